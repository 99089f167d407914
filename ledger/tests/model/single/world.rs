//! One operation, two processes, a network and a seller: every step that any of them can take.

use adcp_ledger_core::rules::{
    ids::LeaseId,
    machine::{
        Action, Around, Begin, Channel, EventKind, Finding, Input, Intent, Observation, Open, Operation,
        Progress, Purpose, Readback, Resume, Silence, State, Verdict, Word, Work, decide,
    },
};

use super::{
    Scenario,
    seller::{Answer, Mishap, Seller, Snapshot, Style, WINDOW},
};
use crate::{
    clock::{self, NOW, in_ticks},
    search::fingerprint,
};

/// A write or a resume on its way. It arrives in this tick or the next, or never.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
struct Request {
    reply_to: Channel,
    answer: Option<Answer>,
    is_late: bool,
}

#[derive(Debug, Clone, Default, PartialEq, Eq, Hash)]
#[expect(clippy::large_enum_variant, reason = "inputs are matched in place")]
enum Job {
    #[default]
    Idle,
    Sending(Request),
    Asking {
        work: Work,
        task: usize,
        epoch: u32,
    },
    Committing(Input),
}

#[derive(Debug, Clone, Default, PartialEq, Eq, Hash)]
struct Process {
    job: Job,
    /// Time passes without waiting for it, until its job is done.
    is_slow: bool,
    /// It holds the only word that a booking was followed by an error, which `trust_replay` assumes is recorded in time.
    is_spared: bool,
}

/// What has happened so far, for the properties to read.
#[derive(Debug, Clone, Default, PartialEq, Eq, Hash)]
pub struct Record {
    pub settlement_events: u8,
    pub dispute_published: bool,
    pub winner_changed: bool,
    pub sent_too_late: bool,
    pub went_backwards: bool,
    /// A bit for each buy that a reply, callback, poll or readback has named.
    pub buys_heard_of: u8,
    /// A permit or a reply was lost, or the reply was an error that proves nothing.
    pub attempt_in_doubt: bool,
    /// A fault struck, or a stall went on, when the replay window had no room left for another attempt.
    pub window_used_up: bool,
}

#[derive(Debug, Clone, PartialEq, Eq, Hash)]
pub struct World {
    pub op: Operation,
    pub seller: Seller,
    pub record: Record,
    processes: [Process; 2],
    /// Requests that nobody waits for any more.
    strays: Vec<Request>,
    faults_left: u8,
}

#[derive(Debug, Clone, Copy, PartialEq)]
pub enum Step {
    /// A process takes the next step of its job.
    Run(usize),
    StrayArrives(usize),
    TaskEnds(usize, Option<Mishap>),
    OwnerAnswers,
    FireTimer(usize),
    Tick,
    /// A callback or push arrives.
    Deliver(Snapshot),
    Cancel,
    Fault(Fault),
}

#[derive(Debug, Clone, Copy, PartialEq)]
pub enum Fault {
    Crash(usize),
    Slow(usize),
    CannotConnect(usize),
    /// The call ends without an answer. Its request may still arrive.
    CutOff(usize),
    /// The request arrives, and its reply is lost.
    LoseReply(usize),
    /// The commit succeeds, and the process will try it again.
    LoseAcknowledgement(usize),
    Seller(usize, Mishap),
    /// Nothing runs until the seller has forgotten the key.
    Outage,
}

fn silent(channel: Channel, silence: Silence) -> Job {
    Job::Committing(Input::Observed(Observation::new(channel, Word::Silent { silence, retry_after: None })))
}

fn task_number(id: Option<&str>) -> usize {
    id.and_then(|id| id.parse().ok()).expect("the ledger asks only about a task that the seller named")
}

impl World {
    pub fn new(scenario: &Scenario) -> Self {
        let mut op = Operation::new(Intent::Purchase, Open::default(), in_ticks(scenario.send_before), NOW);
        op.agenda.next_try = Some(NOW);
        let (seller, record, processes, strays) = Default::default();
        Self { op, seller, record, processes, strays, faults_left: scenario.faults }
    }

    /// The steps that need no fault. The first one is what a healthy system would do next, and there always is one.
    pub fn healthy_steps(&self) -> Vec<Step> {
        let busy = |index: &usize| self.processes[*index].job != Job::Idle;
        let mut steps: Vec<_> = (0..2).filter(busy).map(Step::Run).collect();
        steps.extend((0..self.strays.len()).map(Step::StrayArrives));
        steps.extend(self.seller.running().map(|task| Step::TaskEnds(task, None)));
        if self.op.pause().is_some_and(|pause| pause.resume == Resume::Awaited) {
            steps.push(Step::OwnerAnswers);
        }
        if self.op.due_at().is_some_and(|due| due <= NOW) {
            steps.extend((0..2).find(|index| !busy(index)).map(Step::FireTimer));
        } else if self.processes.iter().all(|process| process.job == Job::Idle || process.is_slow) {
            steps.push(Step::Tick);
        }
        steps
    }

    pub fn steps(&self, scenario: &Scenario) -> Vec<Step> {
        let mut steps = self.healthy_steps();
        for task in self.seller.running() {
            let endings =
                scenario.mishaps.iter().filter(|it| matches!(it, Mishap::Refuses | Mishap::BooksThenBreaks));
            steps.extend(endings.map(|mishap| Step::TaskEnds(task, Some(*mishap))));
        }
        if scenario.style != Style::Direct {
            steps.extend(self.seller.snapshots().map(Step::Deliver));
        }
        steps.extend(scenario.cancels.then_some(Step::Cancel));
        if self.faults_left > 0 {
            steps.extend(self.faults(scenario).into_iter().map(Step::Fault));
        }
        steps
    }

    fn faults(&self, scenario: &Scenario) -> Vec<Fault> {
        let mut faults = Vec::new();
        if !self.processes.iter().any(|process| process.is_spared) {
            faults.push(Fault::Outage);
        }
        for (index, process) in self.processes.iter().enumerate() {
            match process.job {
                Job::Idle => continue,
                Job::Committing(_) => faults.push(Fault::LoseAcknowledgement(index)),
                Job::Asking { .. } => faults.push(Fault::CutOff(index)),
                Job::Sending(request) => {
                    faults.extend([
                        Fault::CannotConnect(index),
                        Fault::CutOff(index),
                        Fault::LoseReply(index),
                    ]);
                    let can_book =
                        request.answer.is_none() && !self.seller.holds_key() && self.is_alone(index);
                    let mishaps = scenario.mishaps.iter().filter(|mishap| can_book || !mishap.books());
                    faults.extend(mishaps.map(|mishap| Fault::Seller(index, *mishap)));
                }
            }
            if !process.is_spared {
                faults.push(Fault::Crash(index));
                faults.extend((!process.is_slow).then_some(Fault::Slow(index)));
            }
        }
        faults
    }

    /// Whether a process is on time, and its request is the only one on the wire.
    fn is_alone(&self, index: usize) -> bool {
        let is_on_time = matches!(self.processes[index], Process { job: Job::Sending(it), is_slow: false, .. } if !it.is_late);
        is_on_time && self.strays.is_empty() && !matches!(self.processes[1 - index].job, Job::Sending(_))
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
                let job = std::mem::take(&mut self.processes[index].job);
                self.processes[index].job = self.run(job, scenario);
            }
            Step::StrayArrives(index) => {
                let request = self.strays.remove(index);
                self.arrive(request, None, scenario);
            }
            Step::TaskEnds(task, mishap) => self.seller.finish(task, mishap),
            Step::OwnerAnswers => {
                let pause = self.op.pause().expect("a pause");
                let action =
                    Action::Resume { generation: pause.generation, input: pause.question.clone().into() };
                self.commit(&Input::Acted(action), scenario);
            }
            Step::FireTimer(index) => {
                if let Verdict::Work(work) = self.commit(&Input::Timer, scenario) {
                    self.processes[index].job = self.start(work, scenario);
                }
            }
            Step::Tick => {
                self.tick();
                if self.processes.iter().any(|process| process.is_slow) {
                    self.note_delay();
                }
            }
            Step::Deliver(snapshot) => {
                let is_callback = scenario.style == Style::Task;
                let channel = if is_callback { Channel::Callback { addressed: true } } else { Channel::Push };
                self.commit(&Input::Observed(self.seller.tell(scenario.style, snapshot, channel)), scenario);
            }
            Step::Cancel => drop(self.commit(&Input::Acted(Action::Cancel { by_operator: false }), scenario)),
            Step::Fault(fault) => {
                self.faults_left -= 1;
                self.suffer(fault, scenario);
                self.note_delay();
            }
        }
    }

    fn note_delay(&mut self) {
        // A lease must run out, and the seller's list catch up, before the next attempt.
        if let Some(Open { progress: Progress::Uncertain(uncertain), .. }) = self.op.open() {
            self.record.window_used_up |= uncertain.resend_until.is_some_and(|until| until <= in_ticks(2));
        }
    }

    fn start(&self, work: Work, scenario: &Scenario) -> Job {
        let lease = (0..).map(LeaseId).find(|id| !self.uses_lease(*id)).expect("a free token");
        let task = match work {
            Work::Send => {
                return Job::Committing(Input::Begin(Begin { lease, replay: scenario.declares() }));
            }
            Work::Resume => return Job::Committing(Input::BeginResume { lease }),
            Work::Poll => task_number(self.op.seller_task_id.as_deref()),
            Work::GetTask => task_number(self.op.continuation.as_ref().map(|task| task.task_id.as_str())),
            Work::ReadBack => 0,
            Work::Stop => unreachable!("nobody asks for a stop"),
        };
        Job::Asking { work, task, epoch: self.op.agenda.epoch }
    }

    fn uses_lease(&self, id: LeaseId) -> bool {
        let carries_it = |process: &Process| match &process.job {
            Job::Committing(Input::Begin(Begin { lease, .. }) | Input::BeginResume { lease }) => *lease == id,
            Job::Committing(Input::Observed(Observation { channel, .. }))
            | Job::Sending(Request { reply_to: channel, .. }) => *channel == Channel::Resume { lease: id },
            _ => false,
        };
        self.op.lease().is_some_and(|lease| lease.id == id) || self.processes.iter().any(carries_it)
    }

    fn run(&mut self, job: Job, scenario: &Scenario) -> Job {
        match job {
            Job::Idle => Job::Idle,
            Job::Sending(request) => Job::Committing(Input::Observed(self.arrive(request, None, scenario))),
            Job::Asking { work: Work::ReadBack, epoch, .. } => {
                let finding =
                    if scenario.can_be_read_back { self.seller.list_buys() } else { Finding::Impossible };
                Job::Committing(Input::ReadBack(Readback { epoch, began_at: NOW, finding }))
            }
            Job::Asking { work, task, epoch } => Job::Committing(Input::Observed(self.seller.look_up(
                scenario.style,
                task,
                asked(work, epoch),
            ))),
            Job::Committing(input) => match self.commit(&input, scenario) {
                Verdict::Permit => Job::Sending(self.permitted_request()),
                _ => Job::Idle,
            },
        }
    }

    fn permitted_request(&mut self) -> Request {
        let lease = self.op.lease().expect("a permit comes with a lease");
        let (reply_to, answer) = match lease.purpose {
            Purpose::Attempt(attempt) => {
                self.record.sent_too_late |= self.op.send_before <= NOW;
                (Channel::Reply { attempt }, None)
            }
            Purpose::Resume => {
                let task = self.op.continuation.as_ref().expect("a resume has a Task");
                let question = task.input.as_ref().and_then(|input| input.as_str()?.parse().ok());
                let answer = Answer {
                    task: task_number(Some(&task.task_id)),
                    question: question.expect("the input is kept"),
                };
                (Channel::Resume { lease: lease.id }, Some(answer))
            }
        };
        Request { reply_to, answer, is_late: false }
    }

    fn arrive(&mut self, request: Request, mishap: Option<Mishap>, scenario: &Scenario) -> Observation {
        match request.answer {
            Some(answer) => self.seller.resume(scenario.style, answer, mishap, request.reply_to),
            None => self.seller.write(scenario.style, scenario.memory, mishap, request.reply_to),
        }
    }

    fn suffer(&mut self, fault: Fault, scenario: &Scenario) {
        let index = match fault {
            Fault::Outage => return (0..WINDOW).for_each(|_| self.tick()),
            Fault::Slow(index) => return self.processes[index].is_slow = true,
            Fault::Crash(index)
            | Fault::CannotConnect(index)
            | Fault::CutOff(index)
            | Fault::LoseReply(index)
            | Fault::LoseAcknowledgement(index)
            | Fault::Seller(index, _) => index,
        };
        self.record.attempt_in_doubt |= matches!(
            fault,
            Fault::Crash(_)
                | Fault::CutOff(_)
                | Fault::LoseReply(_)
                | Fault::Seller(_, Mishap::IsUnavailable)
        );
        self.processes[index].job = match (fault, self.processes[index].job.clone()) {
            (Fault::Crash(_), job) => {
                if let Job::Sending(request) = job {
                    self.strays.push(request);
                }
                Job::Idle
            }
            (Fault::LoseAcknowledgement(_), Job::Committing(input)) => {
                self.record.attempt_in_doubt |= self.commit(&input, scenario) == Verdict::Permit;
                Job::Committing(input)
            }
            (Fault::CannotConnect(_), Job::Sending(request)) => silent(request.reply_to, Silence::NotSent),
            (Fault::CutOff(_), Job::Sending(request)) => {
                self.strays.push(request);
                silent(request.reply_to, Silence::Lost)
            }
            (Fault::LoseReply(_), Job::Sending(request)) => {
                self.arrive(request, None, scenario);
                silent(request.reply_to, Silence::Lost)
            }
            (Fault::Seller(_, mishap), Job::Sending(request)) => {
                self.processes[index].is_spared = mishap.books() && !scenario.can_be_read_back;
                Job::Committing(Input::Observed(self.arrive(request, Some(mishap), scenario)))
            }
            (Fault::CutOff(_), Job::Asking { work: Work::ReadBack, epoch, .. }) => {
                Job::Committing(Input::ReadBack(Readback { epoch, began_at: NOW, finding: Finding::Failed }))
            }
            (Fault::CutOff(_), Job::Asking { work, epoch, .. }) => silent(asked(work, epoch), Silence::Lost),
            (fault, job) => unreachable!("{fault:?} is not offered during {job:?}"),
        };
    }

    fn tick(&mut self) {
        clock::shift(&mut self.op, 1);
        self.seller.tick();
        self.strays.retain_mut(|request| !std::mem::replace(&mut request.is_late, true));
        for process in &mut self.processes {
            if let Job::Committing(Input::ReadBack(readback)) = &mut process.job {
                readback.began_at = in_ticks(-1);
            }
            if let Job::Sending(request) = &mut process.job
                && std::mem::replace(&mut request.is_late, true)
            {
                process.job = silent(request.reply_to, Silence::Lost);
                self.record.attempt_in_doubt = true;
            }
        }
    }

    /// The store makes decisions serial, so each is one step.
    fn commit(&mut self, input: &Input, scenario: &Scenario) -> Verdict {
        let decision = decide(&self.op, &Around::default(), input, &scenario.policy(), NOW);
        let (record, before, next) = (&mut self.record, &self.op, &decision.next);
        for event in &decision.effects.events {
            record.settlement_events += u8::from(*event == EventKind::Settled);
            record.dispute_published |= *event == EventKind::Disputed;
        }
        record.winner_changed |= before.is_settled() && winner(before) != winner(next);
        let question = |op: &Operation| op.pause()?.question.as_ref()?.parse::<usize>().ok();
        let asks_again = next.pauses > before.pauses && question(next) != Some(before.pauses as usize);
        let is_unsure = |op: &Operation| {
            matches!(op.state(), State::Staged | State::Dispatching | State::DispatchUncertain)
        };
        record.went_backwards |= asks_again || (is_unsure(next) && !is_unsure(before));
        let named = match input {
            Input::Observed(Observation { channel: Channel::Push, .. }) => Vec::new(),
            Input::Observed(Observation { word: Word::Completed(it), .. }) => {
                it.media_buy_id.iter().collect()
            }
            Input::ReadBack(Readback { finding: Finding::Found(buys), .. }) => {
                buys.iter().map(|it| &it.0).collect()
            }
            _ => Vec::new(),
        };
        for number in named.iter().filter_map(|buy| buy.strip_prefix("buy-")?.parse::<u8>().ok()) {
            record.buys_heard_of |= 1 << number;
        }
        self.op = decision.next;
        clock::shift(&mut self.op, 0);
        decision.verdict
    }

    /// Merges states that no later step can tell apart.
    fn normalize(&mut self) {
        // Every wait is under a tick, so only whether there has been a try matters.
        (self.op.agenda.tries, self.op.agenda.idle_entries) = (self.op.agenda.tries.min(1), 0);
        let current = std::mem::replace(&mut self.op.agenda.epoch, 1);
        for process in &mut self.processes {
            match &mut process.job {
                Job::Idle => *process = Process::default(),
                Job::Asking { epoch, .. }
                | Job::Committing(
                    Input::ReadBack(Readback { epoch, .. })
                    | Input::Observed(Observation {
                        channel: Channel::Poll { epoch } | Channel::GetTask { epoch },
                        ..
                    }),
                ) => *epoch = u32::from(*epoch == current),
                _ => {}
            }
        }
        if self.op.is_settled() {
            (self.record.attempt_in_doubt, self.record.window_used_up) = (false, false);
        }
        let [first, second] = &self.processes;
        if second.job != Job::Idle && (first.job == Job::Idle || fingerprint(first) > fingerprint(second)) {
            self.processes.swap(0, 1);
        }
    }

    pub fn requests_in_flight(&self) -> usize {
        self.strays.len()
            + self.processes.iter().filter(|process| matches!(process.job, Job::Sending(_))).count()
    }
}

fn asked(work: Work, epoch: u32) -> Channel {
    if work == Work::Poll { Channel::Poll { epoch } } else { Channel::GetTask { epoch } }
}

fn winner(op: &Operation) -> impl PartialEq {
    (op.state(), op.settlement().map(|it| (it.source, it.fingerprint, &it.media_buy_id)))
}
