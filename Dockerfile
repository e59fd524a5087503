# The same image as `make image`: the binary, the libraries that it loads and the public CAs.
FROM rust:1.95-bookworm AS build
WORKDIR /build
COPY Cargo.toml Cargo.lock ./
COPY src src
COPY scripts/rootfs scripts/
COPY tests/cluster/main.rs tests/cluster/
RUN cargo build --release --locked && scripts/rootfs target/release/spillway /image

FROM scratch
COPY --from=build /image /
COPY --from=build /etc/ssl/certs/ca-certificates.crt /etc/ssl/certs/
USER 65532:65532
ENV PATH=/bin
ENTRYPOINT ["/bin/spillway"]
CMD ["operator"]
