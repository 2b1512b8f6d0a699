fn main() {
    let operation = std::env::args().nth(1).unwrap();
    println!("{}", calculator::calculate(&operation, 6, 2).unwrap());
}
