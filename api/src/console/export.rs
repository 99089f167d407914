//! Lists as CSV files, for a spreadsheet.

use adcp_ledger_core::{Error, Filter, Money, OperationView, inert};
use axum::{
    body::Body,
    http::{StatusCode, header},
    response::{IntoResponse, Response},
};
use futures_util::{StreamExt, stream};
use jiff::Timestamp;

use super::{layout::Page, money, operations::account, session::Visit};
use crate::problem::Problem;

#[rustfmt::skip]
const OPERATION_COLUMNS: [&str; 16] = [
    "tenant", "id", "natural_key", "purchase_order_ref", "seller", "account", "tool", "state", "disputed", "amount",
    "currency", "committed", "media_buy_id", "staged_by", "created_at", "settled_at",
];

/// Rows as CSV, in which no text is taken for a formula.
fn csv<const N: usize>(rows: impl IntoIterator<Item = [impl AsRef<str>; N]>) -> Vec<u8> {
    let mut writer = csv::Writer::from_writer(Vec::new());
    for row in rows {
        writer
            .write_record(row.map(|cell| inert(&cell.as_ref().replace(char::is_control, " "))))
            .expect("memory takes any row");
    }
    writer.into_inner().expect("memory takes any row")
}

fn download(name: &str, body: Body) -> Response {
    let disposition = format!("attachment; filename=\"{name}.csv\"");
    ([(header::CONTENT_TYPE, "text/csv; charset=utf-8"), (header::CONTENT_DISPOSITION, &disposition)], body)
        .into_response()
}

fn bad_filter() -> Problem {
    Problem::new(StatusCode::BAD_REQUEST, "bad_query", "a filter is not valid: go back and correct it")
}

fn operation_row(it: &OperationView) -> [String; 16] {
    let (text, time) =
        (|text: Option<&str>| text.unwrap_or_default().to_owned(), |time: Timestamp| format!("{time:.0}"));
    [
        it.tenant.clone(),
        it.id.clone(),
        it.natural_key.clone(),
        text(it.purchase_order_ref.as_deref()),
        it.seller.clone(),
        text(account(it)),
        it.tool.clone(),
        it.state.clone(),
        it.disputed.to_string(),
        it.commitment.map(|money| money.figure()).unwrap_or_default(),
        it.commitment.map(|money| money.currency.to_string()).unwrap_or_default(),
        it.counted.map(|money| money.figure()).unwrap_or_default(),
        text(it.media_buy_id.as_deref()),
        it.principal.clone(),
        time(it.created_at),
        it.settled_at.map(time).unwrap_or_default(),
    ]
}

/// Every operation that passes the list's filters, a page at a time. A failure breaks the download off.
pub(super) async fn operations(visit: Visit) -> Page {
    let (mut form, tenants, ledger) = (visit.filters(), visit.auth.tenants()?, visit.app.ledger.clone());
    let filter = Filter { limit: Some(Filter::MAX_LIMIT), ..form.operation_filter() };
    if form.has_errors() {
        return Err(bad_filter().into());
    }
    let pages = stream::try_unfold(Some(filter), move |filter| {
        let (ledger, tenants) = (ledger.clone(), tenants.clone());
        async move {
            let Some(filter) = filter else { return Ok::<_, Error>(None) };
            let page = ledger.queries().list(&tenants, &filter).await?;
            let next = page.next_cursor.map(|cursor| Filter { cursor: Some(cursor), ..filter });
            Ok(Some((csv(page.items.iter().map(operation_row)), next)))
        }
    });
    Ok(download("orders", Body::from_stream(stream::iter([Ok(csv([OPERATION_COLUMNS]))]).chain(pages))))
}

pub(super) async fn report(visit: Visit) -> Page {
    let report = money::report(&visit, &mut visit.filters()).await?.ok_or_else(bad_filter)?;
    let rows = report.items.into_iter().map(|it| {
        let [committed, open, spent] =
            [it.committed, it.open, it.spent].map(|sum| Money::new(sum, it.currency).figure());
        [
            it.tenant,
            it.seller,
            it.account.unwrap_or_default(),
            it.currency.to_string(),
            committed,
            open,
            spent,
        ]
    });
    let headings = ["tenant", "seller", "account", "currency", "committed", "open", "spent"];
    let name = format!("commitments-{}", report.from.strftime("%Y-%m-%d"));
    Ok(download(&name, [csv([headings]), csv(rows)].concat().into()))
}
