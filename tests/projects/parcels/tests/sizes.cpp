#include <gtest/gtest.h>

int longest_side = 60;

TEST(Sizes, Longest) { EXPECT_EQ(longest_side, 65); }
TEST(Sizes, DISABLED_Parked) { FAIL(); }
