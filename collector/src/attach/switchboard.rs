//! Passes each call of a runner's processes to its session. Calls of different tests are answered side by side.

use super::ledger::{Ended, Ledger};
use super::{Attachment, Route, Shared, shared_scratch};
use crate::foreground::{Attendant, Foreground};
use crate::searches::Searches;
use crate::session::{Footprint, Session, SpareMaps};
use crate::{CollectorError, locked};
use std::process::{Command, ExitStatus};
use std::sync::{Mutex, mpsc};
use std::time::Instant;
use testimpact_trace::{Event, Listener, Notification};

impl<'a> Attachment<'a> {
    /// Runs the runner. Returns how it ended, what its tests showed and, if that was watched, what it did outside them.
    pub fn run(
        &mut self,
        foreground: Foreground,
        command: Command,
    ) -> Result<(ExitStatus, Ledger<'a>, Option<Footprint>), CollectorError> {
        let (observer, roles, (ended, processes)) = (self.observer, self.roles, mpsc::channel());
        let outside = self.watches_outside.then(|| Session::new(observer, shared_scratch(), SpareMaps::default()));
        std::thread::scope(|scope| {
            let ledger = scope.spawn(|| Ledger::of(processes, observer, roles));
            let switchboard = Switchboard {
                attachment: Mutex::new(self),
                outside: outside.map(Mutex::new),
                searches: Mutex::default(),
                ended,
            };
            let status = foreground.run(command, &switchboard);
            // A process that never asked to exit was killed.
            let left = std::mem::take(&mut locked(&switchboard.attachment).running);
            left.into_values().for_each(|(test, started)| switchboard.conclude(&test, started, None));
            let outside = switchboard.outside.as_ref().map(locked).map(|mut session| {
                let methods = session.take_methods();
                session.footprint(methods, &std::env::vars_os().collect())
            });
            drop(switchboard);
            Ok((status?, ledger.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic)), outside))
        })
    }
}

struct Switchboard<'s, 'a> {
    attachment: Mutex<&'s mut Attachment<'a>>,
    outside: Option<Mutex<Session<'a>>>,
    /// Those of the runner itself, if it is not watched. They only have to be quick.
    searches: Mutex<Searches>,
    ended: mpsc::Sender<Ended<'a>>,
}

impl<'a> Switchboard<'_, 'a> {
    fn conclude(&self, test: &Shared<'a>, started: Instant, code: Option<i32>) {
        if let Some(process) = locked(test).take() {
            // If the ledger's thread has panicked, joining it says so.
            _ = self.ended.send(Ended { process, code, duration: started.elapsed() });
        }
    }
}

impl Attendant for Switchboard<'_, '_> {
    fn is_parallel(&self) -> bool {
        true
    }

    fn call(&self, listener: &Listener, call: &Notification) {
        let events = call.events();
        let route = locked(&self.attachment).route(call, &events);
        let pass = |session: &mut Session, events| {
            session.handle(listener, call, events);
            session.new_claims.clear();
        };
        match route {
            Route::Test(test) => match &mut *locked(&test) {
                Some(test) => return pass(&mut test.session, events),
                None => return listener.resume(call),
            },
            // The runner goes on only once this is answered, so a second attempt at the test ends after the first.
            Route::Ends(test, started, code) => {
                locked(&test).iter_mut().for_each(|test| test.session.follow_loader(listener, call, &events));
                self.conclude(&test, started, Some(code));
                return listener.resume(call);
            }
            Route::Stray(tests) => tests.iter().for_each(|test| {
                let why = "a daemon, or ran beside one, under another runner";
                locked(test).iter_mut().for_each(|test| test.session.cannot_observe(why))
            }),
            Route::Outside => {}
        }
        if let Some(outside) = &self.outside {
            return pass(&mut locked(outside), events);
        }
        let mut searches = locked(&self.searches);
        if !searches.follow(listener, call, &events).is_empty() || events == [Event::Signals] {
            searches.forget_lost();
        }
        drop(searches);
        listener.resume(call)
    }
}
