//! Views, lists, history and the overview. Nothing here changes anything.

pub(crate) mod history;
pub(crate) mod list;
pub(crate) mod overview;
pub(crate) mod view;
