# The same image as `make image` builds.
FROM golang:1.26-bookworm AS build
ARG VERSION=devel
WORKDIR /src
COPY . .
RUN make build VERSION=$VERSION

FROM scratch
COPY --from=build /src/bin/ /usr/bin/
ENV PATH=/usr/bin
ENTRYPOINT ["/usr/bin/rdma-cm-plugin"]
