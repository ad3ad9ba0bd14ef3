# Build from the repository's root, since the example's go.mod takes fxgrace and fxops from there:
#
#   docker build -f example/Dockerfile -t orders:1 .
FROM golang:1.26 AS build
# go.work lists modules that the build context leaves out.
ENV GOWORK=off CGO_ENABLED=0
WORKDIR /src/example
COPY go.mod go.sum /src/
COPY fxops/go.mod fxops/go.sum /src/fxops/
COPY example/go.mod example/go.sum ./
RUN go mod download
COPY . /src/
RUN go build -trimpath -o out/orders . && mkdir out/data

FROM gcr.io/distroless/static-debian12:nonroot
COPY --from=build /src/example/out/orders /orders
# For SQLite and the embedded NATS server, if DATABASE_URL or NATS_URL is unset.
COPY --from=build --chown=65532:65532 /src/example/out/data /data
ENV DATA_DIR=/data ADMIN_ADDR=:8081
USER 65532:65532
EXPOSE 8080 8081
# The image has no curl, so the program asks the ready probe on ADMIN_ADDR.
HEALTHCHECK --interval=5s --timeout=10s --start-period=15s CMD ["/orders", "healthcheck"]
# With no shell in between, SIGTERM reaches the service.
ENTRYPOINT ["/orders"]
