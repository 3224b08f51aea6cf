FROM rust:1.100-trixie AS build
WORKDIR /source
COPY . .
RUN --mount=type=cache,target=/usr/local/cargo/registry \
    --mount=type=cache,target=/source/target,sharing=locked \
    cargo build --release --locked && cp target/release/ortyard /usr/local/bin/

# ONNX Runtime comes through pip, which stays behind in this stage.
FROM python:3.15-slim-trixie AS runtime
ARG RUNTIME="--flavour cpu"
ENV ORTYARD_HOME=/var/lib/ortyard ORT_DISABLE_TELEMETRY=1
COPY --from=build /usr/local/bin/ortyard /usr/local/bin/
RUN ortyard runtime install $RUNTIME

FROM debian:trixie-slim
# Without certificates no HTTP client can be made, even for plain HTTP.
RUN apt-get update \
    && apt-get install --yes --no-install-recommends ca-certificates espeak-ng libstdc++6 \
    && rm -rf /var/lib/apt/lists/* \
    && useradd --uid 10001 --user-group --create-home --home-dir /var/lib/ortyard ortyard
ENV ORTYARD_HOME=/var/lib/ortyard ORT_DISABLE_TELEMETRY=1
COPY --from=runtime --chown=10001:10001 /var/lib/ortyard /var/lib/ortyard
COPY --from=build /usr/local/bin/ortyard /usr/local/bin/
USER 10001:10001
WORKDIR /var/lib/ortyard
ENTRYPOINT ["ortyard"]
CMD ["--help"]
