# Runs `make image` and unpacks its one layer, so that there is only one recipe.
FROM rust:1.95-bookworm AS build
WORKDIR /build
COPY . .
RUN make image
RUN mkdir /image && tar -xOf target/spillway-image.tar layer.tar | tar -xC /image

FROM scratch
COPY --from=build /image /
# scripts/image reads these four lines.
USER 65532:65532
ENV PATH=/bin
ENTRYPOINT ["/bin/spillway"]
CMD ["operator"]
