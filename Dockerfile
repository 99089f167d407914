FROM rust:1.95-bookworm AS build
WORKDIR /src
COPY . .
RUN cargo build --release --locked --bin adcp-ledger

FROM debian:bookworm-slim
RUN apt-get update \
    && apt-get install -y --no-install-recommends ca-certificates \
    && rm -rf /var/lib/apt/lists/*
COPY --from=build /src/target/release/adcp-ledger /usr/local/bin/
USER 65532:65532
# The configuration is mounted here as adcp-ledger.toml.
WORKDIR /etc/adcp-ledger
EXPOSE 8420 8421
ENTRYPOINT ["adcp-ledger"]
CMD ["serve"]
