//! The OpenAPI document: what the handlers declare, and what is true of all of them.

use std::sync::LazyLock;

use axum::{http::header, routing::get};
use utoipa::{
    IntoParams, OpenApi,
    openapi::{
        Content, Ref, RefOr, Required, Response,
        path::{Operation, Parameter, ParameterIn},
        security::{Http, HttpAuthScheme, SecurityRequirement, SecurityScheme},
    },
};
use utoipa_axum::router::OpenApiRouter;

use crate::{App, Problem, events, media_buys, monitoring, operations};

#[derive(OpenApi)]
#[openapi(
    info(
        title = "adcp-ledger",
        description = "Durable AdCP writes: each is made at most once and gets one true outcome."
    ),
    components(schemas(Problem))
)]
struct Base;

/// The routes that need the directory, each with its description.
fn described() -> OpenApiRouter<App> {
    OpenApiRouter::with_openapi(Base::openapi())
        .merge(operations::routes())
        .merge(events::routes())
        .merge(media_buys::routes())
}

pub(crate) fn routes() -> OpenApiRouter<App> {
    static JSON: LazyLock<String> = LazyLock::new(|| openapi().to_json().expect("it has only string keys"));
    described()
        .route("/openapi.json", get(async || ([(header::CONTENT_TYPE, "application/json")], JSON.as_str())))
}

/// The OpenAPI 3.1 document that `/openapi.json` serves.
pub fn openapi() -> utoipa::openapi::OpenApi {
    let mut document = described().into_openapi().merge_from(monitoring::routes().into_openapi());
    let bearer = SecurityScheme::Http(Http::new(HttpAuthScheme::Bearer));
    document.components.get_or_insert_default().add_security_scheme("token", bearer);
    for (path, item) in &mut document.paths.paths {
        for operation in [&mut item.get, &mut item.put, &mut item.post].into_iter().flatten() {
            if path.starts_with("/v1/") {
                add_what_is_shared(operation, path);
            }
            for (_, response) in operation.responses.responses.range_mut("400".to_owned()..) {
                if let RefOr::T(response) = response {
                    let problem = Content::new(Some(Ref::from_schema_name("Problem")));
                    response.content.insert("application/problem+json".into(), problem.into());
                }
            }
        }
    }
    document
}

fn add_what_is_shared(operation: &mut Operation, path: &str) {
    operation.security = Some(vec![SecurityRequirement::new("token", [""; 0])]);
    let mut tenant = Parameter::new("X-Tenant");
    (tenant.parameter_in, tenant.required) = (ParameterIn::Header, Required::False);
    tenant.description = Some("The tenant to act for, if the principal has several".into());
    tenant.schema = Some(<String as utoipa::PartialSchema>::schema());
    operation.parameters.get_or_insert_default().push(tenant.into());
    let has_body = operation.request_body.is_some();
    let problems = [
        (true, "400", "`bad_query`, `malformed_json` or `tenant_required`"),
        (true, "401", "`unauthenticated`"),
        (true, "403", "`forbidden`: the role, the tenant or the account"),
        (path.contains('{'), "404", "`not_found`: there is none, or it is another tenant's"),
        (has_body, "413", "`body_too_large`"),
        (true, "422", "`invalid`, with JSON pointers in `errors`"),
        (true, "503", "`unavailable` or `busy`: repeat the request after `Retry-After`"),
    ];
    for (_, status, description) in problems.into_iter().filter(|(applies, ..)| *applies) {
        operation.responses.responses.insert(status.into(), Response::new(description).into());
    }
}

#[derive(IntoParams)]
#[into_params(parameter_in = Path)]
#[expect(dead_code, reason = "it only describes the parameter")]
pub(crate) struct Id {
    /// The caller's id for the operation.
    #[param(pattern = "^[A-Za-z0-9_.:~@+=-]{1,255}$", example = "op-1")]
    id: String,
}

#[derive(IntoParams)]
#[into_params(parameter_in = Query)]
#[expect(dead_code, reason = "it only describes the parameter")]
pub(crate) struct Wait {
    /// How many seconds to wait for the operation to be settled, paused or in review. More than 300 is 300.
    #[param(minimum = 0)]
    wait: Option<f64>,
}

#[derive(IntoParams)]
#[into_params(parameter_in = Query)]
#[expect(dead_code, reason = "it only describes the parameters")]
pub(crate) struct Paging {
    /// The `next_cursor` of the page before, under the same filters.
    cursor: Option<String>,
    /// The size of the page: 50 by default, and never more than 500.
    #[param(minimum = 1)]
    limit: Option<usize>,
}
