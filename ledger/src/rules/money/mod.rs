//! Amounts of money: what a write commits, and whether the limits allow it.

mod account;
mod amount;
mod budget;
mod commitment;
mod limit;
#[cfg(test)]
mod tests;

pub use self::{
    account::{Charge, account, charges},
    amount::{Currency, Money, NotACurrency, decimal, number, optional_number},
    budget::Budget,
    commitment::{Commitment, Standing},
    limit::{Admission, Approval, Ask, Cap, Exceeded, Limit, Period, Usage, Window, account_name, admit},
};
