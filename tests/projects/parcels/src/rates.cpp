#include <stdexcept>

int letter() { return 85; }
int parcel() { return 450; }

int recover() {
  try {
    throw std::range_error("too heavy");
  } catch (const std::runtime_error &) {
    return 1;
  }
}
