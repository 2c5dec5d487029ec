//! The console's files, which are built into the binary.

use axum::Router;
use axum::response::{IntoResponse, Response};
use axum::routing::get;
use http::header::{CONTENT_SECURITY_POLICY, CONTENT_TYPE, X_FRAME_OPTIONS};

/// With Trusted Types and no policy, the browser itself refuses to make markup of any string.
const POLICY: &str = "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self'; \
    connect-src 'self'; base-uri 'none'; form-action 'none'; frame-ancestors 'none'; \
    require-trusted-types-for 'script'; trusted-types 'none'";
const SCRIPT: &str = "text/javascript; charset=utf-8";
const FILES: [(&str, &str, &str); 13] = [
    ("access.js", SCRIPT, include_str!("assets/access.js")),
    ("api.js", SCRIPT, include_str!("assets/api.js")),
    (
        "checkpoints.js",
        SCRIPT,
        include_str!("assets/checkpoints.js"),
    ),
    ("diff.js", SCRIPT, include_str!("assets/diff.js")),
    ("dom.js", SCRIPT, include_str!("assets/dom.js")),
    ("follow-up.js", SCRIPT, include_str!("assets/follow-up.js")),
    ("grant.js", SCRIPT, include_str!("assets/grant.js")),
    ("jobs.js", SCRIPT, include_str!("assets/jobs.js")),
    ("main.js", SCRIPT, include_str!("assets/main.js")),
    ("review.js", SCRIPT, include_str!("assets/review.js")),
    ("steady.js", SCRIPT, include_str!("assets/steady.js")),
    ("icon.svg", "image/svg+xml", include_str!("assets/icon.svg")),
    (
        "style.css",
        "text/css; charset=utf-8",
        include_str!("assets/style.css"),
    ),
];

pub fn pages() -> Router {
    let mut router = Router::new();
    for (name, kind, content) in FILES {
        router = router.route(
            &format!("/console/assets/{name}"),
            get(([(CONTENT_TYPE, kind)], content)),
        );
    }
    for path in [
        "",
        "/jobs/{job}",
        "/jobs/{job}/review",
        "/jobs/{job}/changes",
        "/checkpoints",
        "/checkpoints/{id}",
        "/requests",
        "/access",
        "/audit",
    ] {
        for end in ["", "/"] {
            router = router.route(&format!("/console{path}{end}"), get(async || page()));
        }
    }
    router
}

/// Its script draws what the address asks for.
pub fn page() -> Response {
    let headers = [
        (CONTENT_TYPE, "text/html; charset=utf-8"),
        (CONTENT_SECURITY_POLICY, POLICY),
        (X_FRAME_OPTIONS, "DENY"),
    ];
    (headers, include_str!("assets/index.html")).into_response()
}
