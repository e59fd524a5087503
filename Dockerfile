# The same image as `make image`: the binary, the tunnel's three helpers, their libraries and the public CAs.
FROM rust:1.95-bookworm AS build
WORKDIR /build
COPY Cargo.toml Cargo.lock ./
COPY src src
COPY charts/spillway/files/tunnel.yaml charts/spillway/files/
COPY scripts/rootfs scripts/
COPY tests/cluster/main.rs tests/cluster/
COPY tests/bench/scale/main.rs tests/bench/scale/
RUN apt-get update && apt-get install -y --no-install-recommends iproute2 nftables
RUN cargo build --release --locked
RUN for program in target/release/spillway /bin/ip /sbin/bridge /usr/sbin/nft; do scripts/rootfs $program /image; done

FROM scratch
COPY --from=build /image /
COPY --from=build /etc/ssl/certs/ca-certificates.crt /etc/ssl/certs/
USER 65532:65532
ENV PATH=/bin
ENTRYPOINT ["/bin/spillway"]
CMD ["operator"]
