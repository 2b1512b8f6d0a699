//! What testimpact stores, prints or passes between its crates.

pub mod build;
pub mod file;
pub mod ids;
pub mod impact;
pub mod input;
pub mod labels;
pub mod manifest;
pub mod place;
pub mod plan;
pub mod probe;
pub mod report;
pub mod settings;

pub use ids::{Configuration, Digest, Hasher, MethodId, ModuleKey, Stamp, TestId, TestKind};
pub use place::{Place, Root, Roots};
