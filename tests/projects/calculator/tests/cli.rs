#[test]
fn program_subtracts() {
    let output = std::process::Command::new(env!("CARGO_BIN_EXE_calculate")).arg("-").env_clear().output().unwrap();
    let expected = std::fs::read(concat!(env!("CARGO_MANIFEST_DIR"), "/tests/difference.txt")).unwrap();
    assert_eq!(output.stdout, expected);
}
