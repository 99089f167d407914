//! Amounts of money: what a write commits, and whether the limits allow it.

mod amount;
mod budget;

pub use self::{
    amount::{Currency, Money, NotACurrency, decimal, number},
    budget::Budget,
};
