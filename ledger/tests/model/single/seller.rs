//! The modelled seller. It knows the truth: what was bought, and which answers arrived.

use adcp_ledger_core::{
    protocol::{AdcpError, TaskStatus},
    rules::{
        ids::{Digest, MediaBuyId},
        machine::{Channel, Commitment, Finding, Native, Observation, Standing, State, Word},
    },
};

/// For how many ticks the seller remembers a key.
pub const WINDOW: u8 = 5;

/// How a seller does a write.
#[derive(Debug, Clone, Copy, PartialEq)]
pub enum Style {
    /// It buys within the call.
    Direct,
    /// It answers `submitted`, calls back and can be polled.
    Task,
    /// It answers with an open A2A Task that pauses this often, and pushes each status.
    Native { pauses: u8 },
}

/// What a seller does with a key that it has seen.
#[derive(Debug, Clone, Copy, PartialEq)]
pub enum Memory {
    Replays,
    /// It buys again, and says that it would.
    None,
    /// It buys again, and says that it replays.
    Lies,
}

/// The ways in which the seller can go wrong on one call, or end a task badly.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub enum Mishap {
    Refuses,
    RateLimits,
    IsUnavailable,
    BooksThenIsUnavailable,
    BooksThenBreaks,
}

impl Mishap {
    pub fn books(self) -> bool {
        matches!(self, Self::BooksThenIsUnavailable | Self::BooksThenBreaks)
    }

    fn word(self) -> Word {
        let code = match self {
            Self::Refuses => "BUDGET_TOO_LOW",
            Self::RateLimits => "RATE_LIMITED",
            Self::IsUnavailable | Self::BooksThenIsUnavailable => "SERVICE_UNAVAILABLE",
            Self::BooksThenBreaks => "INTERNAL_ERROR",
        };
        Word::Ended { state: State::Failed, error: Some(AdcpError::new(code, "")) }
    }
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
enum Status {
    Submitted,
    Working,
    Asks(u8),
    Bought(u8),
    Failed(Mishap),
}

/// One status of one task. Any that there has ever been can be delivered, at any time and any number of times.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub struct Snapshot {
    task: usize,
    revision: usize,
}

#[derive(Debug, Clone, Default, PartialEq, Eq, Hash)]
pub struct Seller {
    /// How many purchases it has made. They are numbered from 1.
    pub buys: u8,
    /// How often an answer to each question has arrived.
    pub answers: [u8; 2],
    /// Whether it has said no to a request or a task.
    pub has_refused: bool,
    /// The task that holds the key, and the ticks until the key is forgotten.
    key: Option<(usize, u8)>,
    /// Each task's statuses, oldest first. A direct write is a task of one status.
    tasks: Vec<Vec<Status>>,
}

pub fn buy_id(number: u8) -> MediaBuyId {
    format!("buy-{number}").into()
}

impl Seller {
    pub fn tick(&mut self) {
        self.key = self.key.map(|(task, left)| (task, left - 1)).filter(|(_, left)| *left > 0);
    }

    pub fn holds_key(&self) -> bool {
        self.key.is_some()
    }

    pub fn would_buy_again(&self) -> bool {
        self.buys > 0 && !self.holds_key()
    }

    /// Whether a task could still lead to a purchase.
    pub fn has_open_task(&self) -> bool {
        self.tasks.iter().any(|task| !matches!(task.last(), Some(Status::Bought(_) | Status::Failed(_))))
    }

    /// The tasks that it can move on by itself.
    pub fn running(&self) -> impl Iterator<Item = usize> {
        (0..self.tasks.len())
            .filter(|task| matches!(self.tasks[*task].last(), Some(Status::Submitted | Status::Working)))
    }

    /// Errors come before the key is looked up, or free it again, so none is replayed.
    pub fn write(
        &mut self,
        style: Style,
        memory: Memory,
        mishap: Option<Mishap>,
        to: Channel,
    ) -> Observation {
        if let (Some((task, _)), None) = (self.key, mishap) {
            return Observation { replayed: true, ..self.tell(style, Snapshot { task, revision: 0 }, to) };
        }
        let first = match (mishap, style) {
            (Some(_), _) | (_, Style::Direct) => self.ending(mishap),
            (None, Style::Task) => Status::Submitted,
            (None, Style::Native { pauses: 0 }) => Status::Working,
            (None, Style::Native { .. }) => Status::Asks(0),
        };
        if let (Some(mishap), Style::Direct | Style::Task) = (mishap, style) {
            return Observation::new(to, mishap.word());
        }
        // Over A2A even an error is a Task of its own, and is pushed.
        let task = self.tasks.len();
        self.tasks.push(vec![first]);
        if mishap.is_none() && memory == Memory::Replays {
            self.key = Some((task, WINDOW));
        }
        self.tell(style, Snapshot { task, revision: 0 }, to)
    }

    /// A resume that is turned down leaves the Task paused.
    pub fn resume(
        &mut self,
        style: Style,
        answer: Answer,
        mishap: Option<Mishap>,
        to: Channel,
    ) -> Observation {
        if let Some(mishap) = mishap {
            self.has_refused |= mishap == Mishap::Refuses;
            return Observation::new(to, mishap.word());
        }
        self.answers[usize::from(answer.question)] += 1;
        if let (Some(&Status::Asks(asked)), Style::Native { pauses }) =
            (self.tasks[answer.task].last(), style)
        {
            self.tasks[answer.task].push(if asked + 1 < pauses {
                Status::Asks(asked + 1)
            } else {
                Status::Working
            });
        }
        self.look_up(style, answer.task, to)
    }

    pub fn finish(&mut self, task: usize, mishap: Option<Mishap>) {
        let ending = self.ending(mishap);
        self.tasks[task].push(ending);
    }

    fn ending(&mut self, mishap: Option<Mishap>) -> Status {
        self.buys += u8::from(mishap.is_none_or(Mishap::books));
        self.has_refused |= mishap == Some(Mishap::Refuses);
        mishap.map_or(Status::Bought(self.buys), Status::Failed)
    }

    pub fn look_up(&self, style: Style, task: usize, to: Channel) -> Observation {
        self.tell(style, Snapshot { task, revision: self.tasks[task].len() - 1 }, to)
    }

    pub fn list_buys(&self) -> Finding {
        match self.buys {
            0 => Finding::Nothing,
            buys => Finding::Found((1..=buys).map(|buy| (buy_id(buy), Standing::Bought)).collect()),
        }
    }

    pub fn snapshots(&self) -> impl Iterator<Item = Snapshot> {
        let tasks = self.tasks.iter().enumerate();
        tasks
            .flat_map(|(task, statuses)| (0..statuses.len()).map(move |revision| Snapshot { task, revision }))
    }

    pub fn tell(&self, style: Style, Snapshot { task, revision }: Snapshot, to: Channel) -> Observation {
        let (word, state) = match self.tasks[task][revision] {
            Status::Submitted => (Word::Open(State::Submitted), TaskStatus::Submitted),
            Status::Working => (Word::Open(State::Working), TaskStatus::Working),
            Status::Asks(question) => (
                Word::Paused {
                    state: State::InputRequired,
                    question: Some(question.to_string()),
                    details: None,
                },
                TaskStatus::InputRequired,
            ),
            Status::Bought(buy) => {
                let (fingerprint, media_buy_id) = (Digest([buy; 32]), Some(buy_id(buy)));
                let commitment = Commitment { fingerprint, media_buy_id, ..Commitment::default() };
                (Word::Completed(commitment), TaskStatus::Completed)
            }
            Status::Failed(mishap) => (mishap.word(), TaskStatus::Failed),
        };
        let native = matches!(style, Style::Native { .. }).then(|| Native {
            task_id: task.to_string().into(),
            context_id: Some("context".into()),
            state,
            revision: Some(revision as u64),
            status: Digest([revision as u8 + 1; 32]),
        });
        let task_id = (style == Style::Task).then(|| task.to_string().into());
        Observation { task_id, native, ..Observation::new(to, word) }
    }
}

/// The owner's answer to one question of one Task.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub struct Answer {
    pub task: usize,
    pub question: u8,
}
