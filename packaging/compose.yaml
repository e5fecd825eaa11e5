# tailpost as a node of its own, with no privileges and no published port.
#
#   TS_AUTHKEY=tskey-auth-... docker compose -f packaging/compose.yaml up -d --build
#   docker compose -f packaging/compose.yaml exec tailpost tailpost whoami
name: tailpost

services:
  tailscale:
    image: tailscale/tailscale:stable
    environment:
      # Needed for the first start only.
      TS_AUTHKEY: ${TS_AUTHKEY:-}
      TS_AUTH_ONCE: "true"
      TS_HOSTNAME: ${TS_HOSTNAME:-tailpost}
      TS_USERSPACE: "true"
      TS_STATE_DIR: /var/lib/tailscale
      # Must match tailscale_socket in tailpost's config. The default is under /tmp, which tailpost
      # never searches.
      TS_SOCKET: /var/run/tailscale/tailscaled.sock
    volumes:
      - tailscale-state:/var/lib/tailscale
      - tailscale-socket:/var/run/tailscale
    restart: unless-stopped

  tailpost:
    build:
      context: ..
      dockerfile: packaging/Dockerfile
    # A userspace tailscaled hands each peer's connection to its own 127.0.0.1.
    network_mode: service:tailscale
    depends_on:
      tailscale:
        condition: service_started
        restart: true
    volumes:
      - home:/home/tailpost/.tailpost
      - tailscale-socket:/run/tailscale:ro
    # Reaps what adapters leave behind.
    init: true
    cap_drop: [ALL]
    security_opt: ["no-new-privileges:true"]
    # When Tailscale's container restarts itself, it gets a new network. The daemon then exits, to be started in it.
    restart: unless-stopped

volumes:
  home:
  tailscale-socket:
  tailscale-state:
