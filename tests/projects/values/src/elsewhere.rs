#[inline(never)]
pub fn fail() {
    panic!()
}
