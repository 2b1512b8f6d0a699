use std::io::{BufRead, BufReader, Write};
use std::net::{TcpListener, TcpStream};
use std::sync::LazyLock;

static PRICES: LazyLock<Vec<u32>> = LazyLock::new(load_prices);

fn load_prices() -> Vec<u32> {
    vec![3, 4]
}

fn cheapest() -> String {
    PRICES[0].to_string()
}

fn dearest() -> String {
    PRICES[1].to_string()
}

fn greet() -> String {
    "hello".to_owned()
}

fn handle(mut stream: TcpStream) {
    let request: Vec<_> = BufReader::new(&stream).lines().map_while(Result::ok).take_while(|it| !it.is_empty()).collect();
    let body = match request[0].split(' ').nth(1).unwrap() {
        "/greet" => greet(),
        "/cheapest" => cheapest(),
        "/dearest" => dearest(),
        _ => std::process::abort(),
    };
    write!(stream, "HTTP/1.1 200 OK\r\nContent-Length: {}\r\n\r\n{body}", body.len()).unwrap();
}

fn main() {
    let listener = TcpListener::bind(("127.0.0.1", std::env::args().nth(1).unwrap().parse().unwrap())).unwrap();
    println!("listening");
    for stream in listener.incoming() {
        handle(stream.unwrap());
    }
}
