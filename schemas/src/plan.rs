//! Changes to the test plan. They live beside the impact files and outlast them.

use crate::file::Stored;
use crate::impact::TestResult;
use crate::{Configuration, Stamp, TestId};
use serde::{Deserialize, Serialize};

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct PlanChange {
    pub stamp: Stamp,
    pub change: Change,
}

impl Stored for PlanChange {
    const KIND: &'static [u8; 4] = b"PLAN";
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum Change {
    /// Makes these pairs active.
    Reset(Vec<(Configuration, TestId)>),
    /// Chooses the build in use, or the working tree again.
    UseBuild(Option<String>),
    /// Results without their records. A run's failures are repeated here, so that losing its impact file cannot revive
    /// an older pass; `clean` keeps each pair's last result here.
    Results(crate::impact::Run, Vec<(TestId, TestResult)>),
}
