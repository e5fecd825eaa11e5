# From the repository's root: docker build -f packaging/Dockerfile -t tailpost .
# The image has no tailscaled. compose.yaml runs it beside one.

FROM rust:1.100-bookworm AS build
WORKDIR /src
COPY . .
RUN cargo build --release --locked -p tailpost

FROM debian:bookworm-slim
RUN apt-get update \
 && apt-get install -y --no-install-recommends ca-certificates tzdata \
 && rm -rf /var/lib/apt/lists/* \
 && useradd --uid 7766 --create-home tailpost
COPY --from=build /src/target/release/tailpost /usr/local/bin/
COPY LICENSE-APACHE LICENSE-MIT /usr/local/share/doc/tailpost/

USER tailpost
WORKDIR /home/tailpost
# A new volume starts as a copy of this home.
RUN umask 077 \
 && mkdir .tailpost \
 && echo '{"tailscale_socket": "/run/tailscale/tailscaled.sock"}' >.tailpost/config.json
VOLUME /home/tailpost/.tailpost

ENTRYPOINT ["tailpost"]
CMD ["serve"]
