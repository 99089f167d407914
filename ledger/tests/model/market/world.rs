//! Several operations, their processes, a network, a seller and a person: every step that any of them can take.

use adcp_ledger_core::{
    protocol::Replay,
    rules::{
        ids::LeaseId,
        machine::{
            Action, Begin, Channel, Finding, Input, Observation, Operation, Phase, Purpose, Readback, Reason,
            Resolution, Silence, Verdict, Word, Work,
        },
    },
};

use super::{
    Scenario,
    ledger::Ledger,
    seller::{Approval, Mishap, Seller, buy_id},
};
use crate::{
    clock::{self, NEVER, NOW, TICK, in_ticks},
    search::fingerprint,
};

#[derive(Debug, Clone, PartialEq, Eq, Hash)]
enum Task {
    Sending {
        attempt: u32,
    },
    Asking {
        work: Work,
        epoch: u32,
    },
    /// Inputs to commit one at a time, each for an operation.
    Committing(Vec<(usize, Input)>),
}

/// What one process is doing for one operation.
#[derive(Debug, Clone, PartialEq, Eq, Hash)]
struct Job {
    write: usize,
    task: Task,
    /// Time passes, and others take the operation up, without waiting for it.
    is_slow: bool,
}

/// A request that nobody waits for any more.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash)]
struct Stray {
    write: usize,
    /// After how many more ticks it can no longer arrive.
    ticks_left: u8,
}

/// What has happened so far, for the properties to read.
#[derive(Debug, Clone, Default, PartialEq, Eq, Hash)]
pub struct Record {
    /// How many of the scenario's writes the agent has handed in.
    pub handed_in: usize,
    /// Whether a person has said something that is not so.
    pub person_erred: bool,
    /// Whether a change has landed later than the promises assume.
    pub landed_unawaited: bool,
    /// A bit for each change that has been in review, where it holds back no later write.
    reviewed: u8,
    pub resolved_with_anothers_buy: bool,
    pub sent_while_frozen: bool,
    pub sent_under_a_held_key: bool,
    pub sent_after_a_later_write: bool,
    pub stop_waited: bool,
    /// The highest write, other than a stop, that has had a permit.
    last_sent: usize,
}

#[derive(Debug, Clone, PartialEq, Eq, Hash)]
pub struct World {
    pub ledger: Ledger,
    pub seller: Seller,
    pub record: Record,
    jobs: Vec<Job>,
    strays: Vec<Stray>,
    faults_left: u8,
}

#[derive(Debug, Clone, Copy, PartialEq)]
pub enum Step {
    /// A job takes its next step.
    Run(usize),
    StrayArrives(usize),
    TaskEnds(usize),
    Decide(usize, Approval),
    FireTimer(usize),
    /// The agent hands in its next write.
    Stage,
    Release(usize),
    Thaw,
    Tick,
    CallBack(usize),
    /// A person settles an operation in review as it really is, or closes its dispute.
    Review(usize),
    Fault(Fault),
}

#[derive(Debug, Clone, Copy, PartialEq)]
pub enum Fault {
    Crash(usize),
    Slow(usize),
    /// The call ends without the seller's answer. A write may still arrive.
    CutOff(usize, Silence),
    /// The write arrives, and the seller does this. Unless the last is true, its answer is lost.
    Seller(usize, Option<Mishap>, bool),
    /// A person says that an operation in review bought this, or else nothing, and is wrong.
    Misjudge(usize, Option<usize>),
    Freeze,
}

fn silent(channel: Channel, silence: Silence) -> Input {
    Input::Observed(Observation::new(channel, Word::Silent { silence, retry_after: None }))
}

impl World {
    pub fn new(scenario: &Scenario) -> Self {
        let (ledger, record, jobs, strays) = Default::default();
        let seller = Seller::new(scenario.is_running);
        Self { ledger, seller, record, jobs, strays, faults_left: scenario.faults }
    }

    /// The steps that need no fault and no reviewer. The first is what a healthy system would do next.
    pub fn healthy_steps(&self, scenario: &Scenario) -> Vec<Step> {
        let mut steps: Vec<_> = (0..self.jobs.len()).map(Step::Run).collect();
        steps.extend((0..self.strays.len()).map(Step::StrayArrives));
        steps.extend(self.seller.queued().map(Step::TaskEnds));
        for (buy, _) in self.seller.buys.iter().enumerate().filter(|(_, it)| it.approval == Approval::Pending)
        {
            steps.extend([Approval::Given, Approval::Refused].map(|approval| Step::Decide(buy, approval)));
        }
        let is_taken_up = |write| self.jobs.iter().any(|job| job.write == write && !job.is_slow);
        let free = || self.ledger.ops().filter(|(write, _)| !is_taken_up(*write));
        let due: Vec<_> =
            free().filter(|(_, op)| op.due_at().is_some_and(|at| at <= NOW)).map(|it| it.0).collect();
        let woken = free().map(|it| it.0).filter(|write| !due.contains(write) && self.is_woken(*write));
        steps.extend(due.iter().copied().chain(woken).map(Step::FireTimer));
        steps.extend((self.record.handed_in < scenario.writes.len()).then_some(Step::Stage));
        steps.extend(self.ledger.ops().filter(|(_, op)| op.holds().dispatch).map(|it| Step::Release(it.0)));
        steps.extend(self.ledger.is_frozen.then_some(Step::Thaw));
        if due.is_empty() && self.jobs.iter().all(|job| job.is_slow) {
            steps.push(Step::Tick);
        }
        steps
    }

    /// Whether what it waited for is over, which makes it due early.
    fn is_woken(&self, write: usize) -> bool {
        match self.ledger.op(write).open().and_then(|open| open.obstacle) {
            Some(Reason::Frozen) => !self.ledger.is_frozen,
            Some(Reason::WaitingItsTurn) => self.ledger.around(write).lines[0].ahead.is_none(),
            _ => false,
        }
    }

    pub fn steps(&self, scenario: &Scenario) -> Vec<Step> {
        let mut steps = self.healthy_steps(scenario);
        steps.extend(self.seller.finished().filter(|_| scenario.calls_back).map(Step::CallBack));
        let queue = self.ledger.ops().filter(|(_, op)| op.is_in_review() || op.is_disputed());
        let queue: Vec<_> = queue.map(|it| it.0).filter(|_| scenario.has_reviewer).collect();
        steps.extend(
            queue.iter().filter(|write| self.is_over_at_the_seller(**write)).copied().map(Step::Review),
        );
        if self.faults_left == 0 {
            return steps;
        }
        let mut faults: Vec<_> =
            (scenario.freezes && !self.ledger.is_frozen).then_some(Fault::Freeze).into_iter().collect();
        for write in queue.into_iter().filter(|write| self.ledger.op(*write).is_in_review()) {
            let claims = (0..self.seller.buys.len()).map(Some).chain([None]);
            faults.extend(claims.filter(|it| *it != self.buy_of(write)).map(|it| Fault::Misjudge(write, it)));
        }
        for (index, job) in self.jobs.iter().enumerate() {
            faults.push(Fault::Crash(index));
            match job.task {
                Task::Committing(_) => faults.extend((!job.is_slow).then_some(Fault::Slow(index))),
                Task::Asking { .. } => faults.push(Fault::CutOff(index, Silence::Lost)),
                Task::Sending { .. } => {
                    faults.extend(scenario.silences.iter().map(|silence| Fault::CutOff(index, *silence)));
                    faults.push(Fault::Seller(index, None, false));
                    if !self.seller.would_replay(job.write, self.ledger.rows[&job.write].kind, scenario) {
                        let ways = |mishap: &Mishap| {
                            [true, false].map(|is_heard| Fault::Seller(index, Some(*mishap), is_heard))
                        };
                        faults.extend(scenario.mishaps.iter().flat_map(ways));
                    }
                }
            }
        }
        steps.extend(faults.into_iter().map(Step::Fault));
        steps
    }

    /// Whether the seller could tell a person for good what became of a write.
    fn is_over_at_the_seller(&self, write: usize) -> bool {
        !self.seller.queued().any(|it| it == write)
            && !self.seller.buys.iter().any(|buy| buy.write == write && buy.approval == Approval::Pending)
            && !self.strays.iter().any(|stray| stray.write == write)
    }

    fn buy_of(&self, write: usize) -> Option<usize> {
        self.seller.buys.iter().position(|buy| buy.write == write && buy.approval == Approval::Given)
    }

    pub fn after(&self, step: Step, scenario: &Scenario) -> Self {
        let mut world = self.clone();
        world.take(step, scenario);
        world.normalize();
        world
    }

    fn take(&mut self, step: Step, scenario: &Scenario) {
        match step {
            Step::Run(index) => {
                let job = self.jobs.remove(index);
                let task = self.run(job.write, job.task, scenario);
                self.jobs.extend(task.map(|task| Job { task, ..job }));
            }
            Step::StrayArrives(index) => {
                let write = self.strays.remove(index).write;
                self.record.landed_unawaited |=
                    self.is_unawaited(write) && !self.ledger.op(write).intent.resumes();
                self.arrive(write, 0, None, scenario);
            }
            Step::TaskEnds(write) => {
                let op = self.ledger.op(write);
                let is_unknown = op.intent.changes_a_buy() && op.seller_task_id.is_none();
                let is_followed = write + 1 < self.record.handed_in;
                self.record.landed_unawaited |= self.is_unawaited(write) || (is_unknown && is_followed);
                self.seller.finish(write);
            }
            Step::Decide(buy, approval) => self.seller.buys[buy].approval = approval,
            Step::FireTimer(write) => self.fire_timer(write, scenario),
            Step::Stage => {
                let write = self.record.handed_in;
                self.record.handed_in += 1;
                if self.ledger.stage(write, scenario) {
                    self.hurry(write);
                }
            }
            Step::Release(write) => {
                self.act(write, Action::Release { by_operator: false, token: None });
                self.hurry(write);
            }
            Step::Thaw => self.ledger.is_frozen = false,
            Step::Tick => self.tick(),
            Step::CallBack(write) => {
                let callback = self.seller.tell(write, Channel::Callback { addressed: true });
                self.ledger.commit(write, &Input::Observed(callback));
            }
            Step::Review(write) => drop(self.judge(write, self.buy_of(write))),
            Step::Fault(fault) => {
                self.faults_left -= 1;
                self.suffer(fault, scenario);
            }
        }
    }

    /// Whether the ledger has stopped waiting for a change that it could not follow.
    fn is_unawaited(&self, write: usize) -> bool {
        let op = self.ledger.op(write);
        op.intent.changes_a_buy()
            && (op.is_settled() && op.seller_task_id.is_none() || self.record.reviewed & (1 << write) != 0)
    }

    /// A write's own caller does not wait for the moment that is left to it.
    fn hurry(&mut self, write: usize) {
        let agenda = &mut self.ledger.rows.get_mut(&write).expect("it is staged").op.agenda;
        if agenda.tries == 0 {
            agenda.next_try = agenda.next_try.map(|_| NOW);
        }
    }

    fn act(&mut self, write: usize, action: Action) -> Verdict {
        self.ledger.commit(write, &Input::Acted(action))
    }

    fn judge(&mut self, write: usize, buy: Option<usize>) -> Verdict {
        let media_buy_id = buy.map(buy_id);
        let resolution = match (self.ledger.op(write), buy) {
            (op, _) if op.is_disputed() => Resolution::Reviewed {
                evidence: None,
                stands: media_buy_id,
                frees_key: buy.is_none() && op.had_no_effect(),
            },
            (_, Some(_)) => Resolution::Completed { media_buy_id },
            (_, None) => Resolution::Failed { frees_key: false },
        };
        let owned =
            if self.ledger.op(write).is_settled() { Vec::new() } else { self.ledger.around(write).owned };
        let verdict = self.act(write, Action::Resolve(resolution));
        let is_anothers = owned.into_iter().any(|(owned, _)| Some(owned) == buy.map(buy_id));
        self.record.resolved_with_anothers_buy |= is_anothers && verdict == Verdict::Accepted;
        verdict
    }

    fn fire_timer(&mut self, write: usize, scenario: &Scenario) {
        let Verdict::Work(work) = self.ledger.commit(write, &Input::Timer) else { return };
        let op = self.ledger.op(write);
        let task = match work {
            Work::Send => {
                let replay = Replay::Window(TICK * 2 * NEVER as u32);
                let begin = Begin { lease: self.unused_lease(write), replay };
                Task::Committing(vec![(write, Input::Begin(begin))])
            }
            Work::Stop => {
                let stop = self.ledger.stage_stop(write, scenario);
                return self.hurry(stop);
            }
            work => Task::Asking { work, epoch: op.agenda.epoch },
        };
        self.jobs.push(Job { write, task, is_slow: false });
    }

    fn unused_lease(&self, write: usize) -> LeaseId {
        let offers = |job: &Job, lease: LeaseId| match &job.task {
            Task::Committing(inputs) => matches!(inputs[0], (_, Input::Begin(it)) if it.lease == lease),
            _ => false,
        };
        let is_used = |lease: &LeaseId| self.jobs.iter().any(|job| job.write == write && offers(job, *lease));
        (0..).map(LeaseId).find(|lease| !is_used(lease)).expect("a free token")
    }

    fn run(&mut self, write: usize, task: Task, scenario: &Scenario) -> Option<Task> {
        let inputs = match task {
            Task::Sending { attempt } => {
                vec![(write, Input::Observed(self.arrive(write, attempt, None, scenario)))]
            }
            Task::Asking { work: Work::ReadBack, epoch } => {
                let read = |sought: usize| {
                    let epoch = if sought == write { epoch } else { self.ledger.op(sought).agenda.epoch };
                    let finding = self.ledger.look_for(sought, &self.seller, scenario);
                    (sought, Input::ReadBack(Readback { epoch, began_at: NOW, finding }))
                };
                self.ledger.sought_by(write).into_iter().map(read).collect()
            }
            Task::Asking { epoch, .. } => {
                vec![(write, Input::Observed(self.seller.tell(write, Channel::Poll { epoch })))]
            }
            Task::Committing(mut inputs) => {
                let (subject, input) = inputs.remove(0);
                if self.ledger.commit(subject, &input) == Verdict::Permit {
                    return Some(self.permit(write));
                }
                let op = self.ledger.op(subject);
                self.record.stop_waited |= op.intent.is_stop()
                    && matches!(op.reason(), Some(Reason::Frozen | Reason::WaitingItsTurn));
                inputs
            }
        };
        (!inputs.is_empty()).then_some(Task::Committing(inputs))
    }

    fn permit(&mut self, write: usize) -> Task {
        let (op, record) = (self.ledger.op(write), &mut self.record);
        let Some(Purpose::Attempt(attempt)) = op.lease().map(|lease| lease.purpose) else { unreachable!() };
        let may_have_bought = |(_, other): (usize, &Operation)| {
            !other.had_no_effect() || other.is_disputed() || other.media_buy_id().is_some()
        };
        record.sent_under_a_held_key |= self.ledger.others_of_its_order(write).any(may_have_bought);
        if !op.intent.is_stop() {
            record.sent_while_frozen |= self.ledger.is_frozen;
        }
        if op.intent.changes_a_buy() && !op.intent.is_stop() {
            record.sent_after_a_later_write |= write < record.last_sent;
            record.last_sent = write;
        }
        Task::Sending { attempt }
    }

    fn arrive(
        &mut self,
        write: usize,
        attempt: u32,
        mishap: Option<Mishap>,
        scenario: &Scenario,
    ) -> Observation {
        self.seller.take(write, self.ledger.rows[&write].kind, mishap, scenario, Channel::Reply { attempt })
    }

    fn suffer(&mut self, fault: Fault, scenario: &Scenario) {
        let index = match fault {
            Fault::Freeze => return self.ledger.is_frozen = true,
            Fault::Misjudge(write, buy) => {
                return self.record.person_erred |= self.judge(write, buy) == Verdict::Accepted;
            }
            Fault::Slow(index) => return self.jobs[index].is_slow = true,
            Fault::Crash(index) | Fault::CutOff(index, _) | Fault::Seller(index, ..) => index,
        };
        let Job { write, task, is_slow } = self.jobs.remove(index);
        let input = match (fault, task) {
            (Fault::Crash(_), Task::Sending { .. }) => {
                return self.strays.push(Stray { write, ticks_left: 1 });
            }
            (Fault::Crash(_), _) => return,
            (Fault::CutOff(_, silence), Task::Sending { attempt }) => {
                self.strays.push(Stray { write, ticks_left: 0 });
                silent(Channel::Reply { attempt }, silence)
            }
            (Fault::Seller(_, mishap, is_heard), Task::Sending { attempt }) => {
                let reply = self.arrive(write, attempt, mishap, scenario);
                if is_heard { Input::Observed(reply) } else { silent(reply.channel, Silence::Lost) }
            }
            (Fault::CutOff(..), Task::Asking { work: Work::ReadBack, epoch }) => {
                Input::ReadBack(Readback { epoch, began_at: NOW, finding: Finding::Failed })
            }
            (Fault::CutOff(_, silence), Task::Asking { epoch, .. }) => {
                silent(Channel::Poll { epoch }, silence)
            }
            (fault, task) => unreachable!("{fault:?} is not offered during {task:?}"),
        };
        self.jobs.push(Job { write, task: Task::Committing(vec![(write, input)]), is_slow });
    }

    fn tick(&mut self) {
        self.ledger.rows.values_mut().for_each(|row| clock::shift(&mut row.op, 1));
        self.seller.tick();
        self.strays.retain_mut(|stray| {
            stray.ticks_left.checked_sub(1).map(|left| stray.ticks_left = left).is_some()
        });
        for job in &mut self.jobs {
            match &mut job.task {
                // Its permit has run out.
                Task::Sending { attempt } => {
                    let unsent = silent(Channel::Reply { attempt: *attempt }, Silence::Lost);
                    job.task = Task::Committing(vec![(job.write, unsent)]);
                }
                Task::Committing(inputs) => inputs.iter_mut().for_each(|(_, input)| {
                    if let Input::ReadBack(readback) = input {
                        readback.began_at = in_ticks(-1);
                    }
                }),
                Task::Asking { .. } => {}
            }
        }
    }

    /// Merges states that no later step can tell apart.
    fn normalize(&mut self) {
        let is_current =
            |write: usize, epoch: &mut u32| *epoch = u32::from(*epoch == self.ledger.op(write).agenda.epoch);
        for job in &mut self.jobs {
            match &mut job.task {
                Task::Asking { epoch, .. } => is_current(job.write, epoch),
                Task::Committing(inputs) => inputs.iter_mut().for_each(|(write, input)| match input {
                    Input::ReadBack(Readback { epoch, .. })
                    | Input::Observed(Observation { channel: Channel::Poll { epoch }, .. }) => {
                        is_current(*write, epoch)
                    }
                    _ => {}
                }),
                Task::Sending { .. } => {}
            }
        }
        for (write, row) in &mut self.ledger.rows {
            self.record.reviewed |= u8::from(row.op.is_in_review() && row.op.intent.changes_a_buy()) << write;
            let agenda = &mut row.op.agenda;
            (agenda.epoch, agenda.tries, agenda.idle_entries) = (1, agenda.tries.min(2), 0);
            if let Phase::Open(open) = &mut row.op.phase {
                (open.lead, open.waits_for) = (None, None);
            }
        }
        self.jobs.sort_by_cached_key(|job| (job.write, fingerprint(job)));
        self.strays.sort();
    }
}
