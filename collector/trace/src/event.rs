//! What a paused system call means, whatever its number and arguments were.

use crate::task::{Group, RemoteAddress};
use std::net::SocketAddr;
use std::path::PathBuf;
use testimpact_schemas::input::View;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Access {
    Look(View),
    Execute,
    /// Whatever is there gets replaced, unseen.
    Replace,
    /// Makes a file or link where there must be none.
    Create,
    CreateFolder,
    CreateSymlink,
    /// Opens for writing only, and keeps what is there.
    Append,
    /// Changes it, having depended on this view of it.
    Modify(View),
    Remove,
    /// Takes it away to another name.
    Move,
}

#[derive(Clone, Debug, PartialEq, Eq, Hash, serde::Serialize, serde::Deserialize)]
pub enum Endpoint {
    Network(SocketAddr),
    Path(PathBuf),
    /// An abstract socket, a message queue or the like.
    Named(String),
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Event {
    /// The path is absolute. It keeps its `..`, which a link can make mean something else.
    Path(Access, PathBuf),
    /// A new program is setting up its first thread. Its libraries are mapped, and none of their code has run.
    ProgramStarts,
    /// The loader maps a library's data, having mapped its code.
    LibraryData {
        descriptor: i32,
        offset: u64,
        address: RemoteAddress,
    },
    Binds(Endpoint),
    /// The task has a socket at this address, which the kernel may have chosen.
    Listens(Endpoint),
    Connects(Endpoint),
    NewGroup(Group),
    Exits(i32),
    /// Something that can go differently under our filter, such as a signal that interrupts a paused call.
    Sensitive,
    /// It sends a signal, which is sensitive too.
    Signals,
    AttachesTracer,
    Unobservable(&'static str),
}
