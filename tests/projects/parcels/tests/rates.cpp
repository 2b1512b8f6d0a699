#include <gtest/gtest.h>

int letter();
int parcel();
int recover();
extern int longest_side;
static int allowance = (longest_side += 5);

TEST(Rates, Letter) { EXPECT_EQ(letter(), 85); }
TEST(Rates, Parcel) { EXPECT_EQ(parcel(), 450); }
TEST(Rates, Recovers) { EXPECT_EQ(recover(), 1); }
