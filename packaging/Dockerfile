# docker build -f packaging/Dockerfile -t cordon .
#
# docker run -i --rm -v "$PWD:/work" -v cordon-home:/home/cordon \
#     --security-opt seccomp=unconfined --security-opt apparmor=unconfined --security-opt systempaths=unconfined \
#     --memory 8g --pids-limit 8192 cordon
#
# Docker's default seccomp and AppArmor profiles forbid user namespaces and mounts, and its masks on /proc keep a
# sandbox from mounting its own. No capability is needed. The home folder is a volume because an overlay can't be
# kept on another overlay. A container has no cgroup to divide, so only its own limits hold, for all runs together.

FROM rust:1.95-trixie AS build
WORKDIR /source
COPY Cargo.toml Cargo.lock ./
COPY benches benches
COPY profiles profiles
COPY src src
RUN cargo build --locked --release

FROM debian:trixie-slim
# Runs see what the image has, so add your tool chains and agents here.
RUN apt-get update \
    && apt-get install -y --no-install-recommends ca-certificates git procps python3 ripgrep \
    && rm -rf /var/lib/apt/lists/*
# It must be the owner of the mounted folder.
ARG UID=1000
RUN useradd --create-home --uid "$UID" cordon
COPY --from=build /source/target/release/cordon /usr/bin/cordon
USER cordon
WORKDIR /work
ENTRYPOINT ["cordon"]
CMD ["serve"]
