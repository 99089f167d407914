//! The OpenAPI document: what the handlers declare, and what is true of all of them.

use utoipa::{
    OpenApi,
    openapi::{
        Content, Ref, RefOr, Required, Response,
        path::{Operation, Parameter, ParameterIn},
        security::{Http, HttpAuthScheme, SecurityRequirement, SecurityScheme},
    },
};

use crate::{
    problem::Problem,
    routes::{self, monitoring},
};

#[derive(OpenApi)]
#[openapi(
    info(
        title = "adcp-ledger",
        description = "Durable AdCP writes: each is made at most once and gets one true outcome."
    ),
    components(schemas(Problem))
)]
struct Base;

/// The OpenAPI 3.1 document that `/openapi.json` serves.
pub fn openapi() -> utoipa::openapi::OpenApi {
    let mut document = Base::openapi()
        .merge_from(routes::v1().into_openapi())
        .merge_from(monitoring::routes().into_openapi());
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
