//! Decides which job may start next: in the given order, as far as locks and dependencies allow, and with long jobs
//! early enough that they do not end the run alone.

use rustc_hash::FxHashMap;
use std::collections::BTreeSet;
use testimpact_schemas::input::Claim;

/// Behind a long queue for one lock, looking further finds little and costs much.
const LOOK_AHEAD: usize = 2000;

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub enum Resource {
    Claim(Claim),
    Lock(String),
    SerialGroup(usize),
}

#[derive(Clone, Debug, Default)]
pub struct Needs {
    pub exclusive: Vec<Resource>,
    pub shared: Vec<Resource>,
    /// Nothing else may run meanwhile.
    pub alone: bool,
    /// Jobs that have to end first.
    pub after: Vec<usize>,
    pub microseconds: u64,
}

pub struct Schedule {
    needs: Vec<Needs>,
    workers: u64,
    pending: BTreeSet<usize>,
    by_length: BTreeSet<(u64, usize)>,
    remaining: u64,
    done: Vec<bool>,
    running: Vec<usize>,
    /// How many running jobs share each resource, or `None` while one has it to itself.
    held: FxHashMap<Resource, Option<u32>>,
}

pub enum Next {
    Start(usize),
    Wait,
    Finished,
}

impl Schedule {
    pub fn new(needs: Vec<Needs>, workers: usize) -> Schedule {
        Schedule {
            workers: workers as u64,
            pending: (0..needs.len()).collect(),
            by_length: needs.iter().enumerate().map(|(job, it)| (it.microseconds, job)).collect(),
            remaining: needs.iter().map(|it| it.microseconds).sum(),
            done: vec![false; needs.len()],
            running: Vec::new(),
            held: FxHashMap::default(),
            needs,
        }
    }

    fn is_ready(&self, job: usize) -> bool {
        self.needs[job].after.iter().all(|&earlier| self.done[earlier])
    }

    fn is_free(&self, job: usize) -> bool {
        let needs = &self.needs[job];
        !needs.exclusive.iter().any(|it| self.held.contains_key(it))
            && !needs.shared.iter().any(|it| self.held.get(it) == Some(&None))
    }

    pub fn next(&mut self) -> Next {
        if self.running.iter().any(|&job| self.needs[job].alone) {
            return Next::Wait;
        }
        // The first worker always takes the most urgent job.
        let critical = self
            .by_length
            .last()
            .filter(|(length, _)| !self.running.is_empty() && length * 2 * self.workers >= self.remaining);
        let limit = if self.running.is_empty() { usize::MAX } else { LOOK_AHEAD };
        let mut candidates = critical.map(|it| it.1).into_iter().chain(self.pending.iter().copied().take(limit));
        let job = match candidates.find(|&job| self.is_ready(job) && self.is_free(job)) {
            Some(job) if !self.needs[job].alone || self.running.is_empty() => job,
            _ if !self.running.is_empty() => return Next::Wait,
            // Jobs that wait for each other go in the given order.
            _ => match self.pending.first() {
                Some(&job) => job,
                None => return Next::Finished,
            },
        };
        let needs = &self.needs[job];
        self.pending.remove(&job);
        self.by_length.remove(&(needs.microseconds, job));
        self.remaining -= needs.microseconds;
        self.running.push(job);
        for resource in &needs.shared {
            let holders = self.held.entry(resource.clone()).or_insert(Some(0));
            *holders = holders.map(|count| count + 1);
        }
        self.held.extend(needs.exclusive.iter().map(|resource| (resource.clone(), None)));
        Next::Start(job)
    }

    pub fn finish(&mut self, job: usize) {
        self.running.retain(|&running| running != job);
        self.done[job] = true;
        for resource in self.needs[job].exclusive.iter().chain(&self.needs[job].shared) {
            match self.held.get_mut(resource) {
                Some(Some(count)) if *count > 1 => *count -= 1,
                _ => _ = self.held.remove(resource),
            }
        }
    }

    /// Puts a running job back, to run with nothing beside it.
    pub fn retry_alone(&mut self, job: usize) {
        self.finish(job);
        self.done[job] = false;
        self.needs[job].alone = true;
        self.remaining += self.needs[job].microseconds;
        self.pending.insert(job);
    }

    pub fn is_alone(&self, job: usize) -> bool {
        self.needs[job].alone
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn start(schedule: &mut Schedule) -> Option<usize> {
        if let Next::Start(job) = schedule.next() { Some(job) } else { None }
    }

    #[test]
    fn jobs_with_one_lock_never_overlap() {
        let locked = Needs { exclusive: vec![Resource::Lock("db".into())], microseconds: 1, ..Needs::default() };
        let mut schedule = Schedule::new(vec![locked.clone(), locked, Needs::default()], 2);
        assert_eq!([(); 3].map(|()| start(&mut schedule)), [Some(0), Some(2), None]);
        schedule.finish(0);
        assert_eq!(start(&mut schedule), Some(1));
    }

    #[test]
    fn a_long_job_starts_beside_the_most_urgent() {
        let lasting = |microseconds| Needs { microseconds, ..Needs::default() };
        let mut schedule = Schedule::new(vec![lasting(1), lasting(1), lasting(1), lasting(100)], 2);
        assert_eq!([(); 2].map(|()| start(&mut schedule)), [Some(0), Some(3)]);
    }
}
