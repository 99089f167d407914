//! Freezing and thawing a tenant's sends.

use adcp_ledger_core::{Error, Role, Tenants};
use axum::{body::Body, http::StatusCode, response::IntoResponse};
use maud::html;

use super::{
    form::{Form, as_they_are},
    layout::Page,
    parts::{FREEZE, HOME, Notice},
    session::Visit,
};

pub(super) async fn page(visit: Visit) -> Page {
    render(&visit, &visit.filters()).await
}

async fn render(visit: &Visit, form: &Form) -> Page {
    let mut choices = visit.app.ledger.queries().choices(&visit.auth.principal.tenants).await?;
    if let Tenants::Named(names) = &visit.auth.principal.tenants {
        choices.tenants.clone_from(names);
    }
    let (title, consequence, label) = match form.get("do") {
        Some("thaw") => {
            ("Thaw sending?", "Every order that the freeze has held back goes to its seller at once.", "Thaw")
        }
        _ => (
            "Freeze sending?",
            "No order or change goes out until someone thaws it. Pauses and cancellations still do, and what is \
             already running goes on spending.",
            "Freeze",
        ),
    };
    let content = html! {
        @for freeze in visit.freezes.iter().skip(super::layout::MAX_FREEZES) { (visit.freeze_banner(freeze)) }
        section.verdict.plain.asking {
            form.answer method="post" action=(FREEZE) {
                h1 { (title) }
                p.lead { (consequence) }
                @if visit.is(Role::Operator) {
                    (visit.csrf_field())
                    (form.hidden("do"))
                    @if visit.has_several_tenants() { (form.select("tenant", "Tenant", "Choose one", as_they_are(&choices.tenants))) }
                    (form.select("seller", "Seller", "All sellers", as_they_are(&choices.sellers)))
                    (form.note("Optional. Why, for your colleagues.", false))
                    .buttons { button.primary { (label) } a.button href=(HOME) { "Go back" } }
                } @else {
                    p.hint { "Only an operator can do this." }
                }
            }
        }
    };
    Ok(visit.page(title, content))
}

pub(super) async fn set(visit: Visit, body: Body) -> Page {
    let mut form = visit.form(body).await?;
    let (ledger, seller, note) = (&visit.app.ledger, form.get("seller"), form.get("note"));
    let outcome = match (visit.auth.principal.caller(form.get("tenant")), form.get("do")) {
        (Err(Error::Invalid(_)), _) => Err(Error::invalid("/tenant", "must be chosen")),
        (caller, Some("thaw")) => {
            ledger.admin().thaw(&visit.app.directory, &caller?, seller, note, false).await.map(|()| "Thawed.")
        }
        (caller, _) => ledger.freeze(&caller?, seller, note).await.map(|()| "Frozen."),
    };
    match outcome {
        Ok(done) => Ok(visit.redirect(HOME, &Notice::new("plain", done))),
        Err(error) if form.take_objections(&error) => {
            Ok((StatusCode::UNPROCESSABLE_ENTITY, render(&visit, &form).await?).into_response())
        }
        Err(error) => Err(error.into()),
    }
}
