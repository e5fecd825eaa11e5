package main

import (
	"bytes"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"net"
	"net/http"
	"net/netip"

	"tailscale.com/client/local"
	"tailscale.com/tailcfg"
)

// serveSettled answers 200 if the LocalAPI of every online node shows what
// control last sent it, and otherwise 409 with one difference.
func (t *tailnet) serveSettled(w http.ResponseWriter, r *http.Request) {
	wanted := map[*node]*tailcfg.MapResponse{}
	t.mu.Lock()
	for _, n := range t.nodes {
		if n.online() && !n.expired() {
			wanted[n] = t.fullMap(n)
		}
	}
	t.mu.Unlock()

	for n, want := range wanted {
		if err := checkNode(r.Context(), n.socket, want); err != nil {
			http.Error(w, fmt.Sprintf("%s: %v", n.label, err), http.StatusConflict)
			return
		}
	}
}

func checkNode(ctx context.Context, socket string, want *tailcfg.MapResponse) error {
	transport := &http.Transport{
		DisableKeepAlives: true,
		DialContext: func(ctx context.Context, _, _ string) (net.Conn, error) {
			return new(net.Dialer).DialContext(ctx, "unix", socket)
		},
	}
	api := &local.Client{Transport: transport, OmitAuth: true}

	status, err := api.Status(ctx)
	switch {
	case err != nil:
		return err
	case status.BackendState != "Running":
		return fmt.Errorf("state is %s", status.BackendState)
	case want.Node.HomeDERP == 0 || want.Node.DiscoKey.IsZero():
		return errors.New("has not said how to reach it")
	case len(status.Peer) != len(want.Peers):
		return fmt.Errorf("has %d peers, want %d", len(status.Peer), len(want.Peers))
	}
	for _, n := range append(want.Peers, want.Node) {
		if err := checkWhois(ctx, api, n); err != nil {
			return fmt.Errorf("whois %v: %w", n.Addresses[0].Addr(), err)
		}
	}
	// debug-packet-filter-rules would do, but does not see deltas.
	netmap, err := local.GetDebugResultJSON[struct{ PacketFilterRules []tailcfg.FilterRule }](ctx, api, "current-netmap")
	if err != nil {
		return err
	}
	if err := sameJSON(netmap.PacketFilterRules, want.PacketFilter); err != nil {
		return fmt.Errorf("packet filter: %w", err)
	}
	for _, record := range want.DNSConfig.ExtraRecords {
		reply, _, err := api.QueryDNS(ctx, record.Name, "A")
		// The address is the last thing in a reply with one answer.
		if err != nil || !bytes.HasSuffix(reply, netip.MustParseAddr(record.Value).AsSlice()) {
			return fmt.Errorf("%s does not resolve to %s", record.Name, record.Value)
		}
	}
	return nil
}

func checkWhois(ctx context.Context, api *local.Client, want *tailcfg.Node) error {
	got, err := api.WhoIs(ctx, want.Addresses[0].Addr().String())
	if err != nil {
		return err
	}
	facts := func(n *tailcfg.Node) []any {
		return []any{n.StableID, n.Name, n.User, fmt.Sprint(n.Tags), n.Expired, n.Online, n.DiscoKey, n.HomeDERP}
	}
	return sameJSON(facts(got.Node), facts(want))
}

func sameJSON(got, want any) error {
	g, _ := json.Marshal(got)
	w, _ := json.Marshal(want)
	if !bytes.Equal(g, w) {
		return fmt.Errorf("got %s, want %s", g, w)
	}
	return nil
}
