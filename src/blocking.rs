//! Keeps work that can block off the event loop, so that a slow disk or a lock never delays a kill
//! or a time-out.

/// Does `work` on tokio's pool of threads. Dropping the future does not end it. A panic goes on in
/// the caller.
pub async fn unblock<T: Send + 'static>(work: impl FnOnce() -> T + Send + 'static) -> T {
    match tokio::task::spawn_blocking(work)
        .await
        .map_err(tokio::task::JoinError::try_into_panic)
    {
        Ok(output) => output,
        Err(Ok(panic)) => std::panic::resume_unwind(panic),
        // The runtime is shutting down, and drops the caller next.
        Err(Err(_)) => std::future::pending().await,
    }
}

/// Without a duration, for ever.
pub async fn sleep_for(duration: Option<std::time::Duration>) {
    match duration {
        Some(std::time::Duration::ZERO) => {}
        Some(duration) => tokio::time::sleep(duration).await,
        None => std::future::pending().await,
    }
}
