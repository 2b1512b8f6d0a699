pub fn add(a: i32, b: i32) -> i32 {
    a + b
}

pub fn subtract(a: i32, b: i32) -> i32 {
    a - b
}

pub fn multiply(a: i32, b: i32) -> i32 {
    a * b
}

pub fn negate(a: i32) -> i32 {
    -a
}

pub fn calculate(operation: &str, a: i32, b: i32) -> Option<i32> {
    match operation {
        "+" => Some(add(a, b)),
        "-" => Some(subtract(a, b)),
        "*" => Some(multiply(a, b)),
        "max" => Some(larger(a, b)),
        _ => None,
    }
}

fn larger(a: i32, b: i32) -> i32 {
    a.max(b)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn adds() {
        assert_eq!(add(2, 3), 5);
    }

    #[test]
    fn subtracts() {
        assert_eq!(subtract(5, 3), 2);
    }

    #[test]
    fn multiplies() {
        assert_eq!(multiply(2, 3), 6);
    }

    #[test]
    fn dispatches_add() {
        assert_eq!(calculate("+", 1, 1), Some(2));
    }

    #[test]
    fn refuses_unknown() {
        assert_eq!(calculate("?", 1, 1), None);
    }
}
