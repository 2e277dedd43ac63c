# From the root of a clone: docker build -f deploy/Dockerfile -t weir .
FROM --platform=$BUILDPLATFORM golang:1.27 AS build
WORKDIR /src
COPY go.mod go.sum ./
RUN go mod download
COPY . .
# VERSION is required only without git history.
ARG TARGETOS TARGETARCH VERSION
RUN GOOS=$TARGETOS GOARCH=$TARGETARCH scripts/package /image && mkdir -m 1777 /image/tmp && mkdir /state

FROM scratch
COPY --from=build /etc/ssl/certs/ca-certificates.crt /etc/ssl/certs/
COPY --from=build /image /
# Mount a volume here to keep the state file when the container is replaced.
COPY --from=build --chown=65532:65532 /state /var/lib/weir
ENV STATE_DIRECTORY=/var/lib/weir
VOLUME /var/lib/weir
USER 65532:65532
EXPOSE 8080 8089
ENTRYPOINT ["/weir"]
CMD ["serve"]
