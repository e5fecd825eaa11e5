package main

import (
	"fmt"
	"net/netip"
	"slices"
	"strings"
	"sync"
	"time"

	"tailscale.com/net/tsaddr"
	"tailscale.com/tailcfg"
	"tailscale.com/types/key"
)

// tailnet is all that control knows. Its methods expect mu to be held, except
// the request handlers, which take it.
type tailnet struct {
	suffix  string
	derpMap *tailcfg.DERPMap

	mu      sync.Mutex
	changed chan struct{} // closed and replaced on every change
	lastID  tailcfg.NodeID
	nodes   []*node  // in order of id, as maps must list them
	logins  []string // a user's id is its index plus one
	aliases map[string]netip.Addr
}

// node is one machine. Its slices are replaced, never edited, because maps on
// their way out share them.
type node struct {
	label  string // what commands call it; never sent to tailscaled
	socket string // its LocalAPI
	id     tailcfg.NodeID

	// Set by the admin.
	hostname string
	name     string // FQDN with a trailing dot; empty for a guest
	login    string
	tags     []string
	addr     netip.Addr
	expiry   time.Time
	blocked  map[*node]bool               // sources that may not connect to it
	grants   map[*node]tailcfg.PeerCapMap // by source

	// Reported by its tailscaled.
	key       key.NodePublic
	disco     key.DiscoPublic
	version   tailcfg.CapabilityVersion
	hostinfo  *tailcfg.Hostinfo
	endpoints []netip.AddrPort
	homeDERP  tailcfg.DERPRegionID

	streams  int // open map streams
	lastSeen time.Time
}

func newTailnet(suffix string, derpMap *tailcfg.DERPMap) *tailnet {
	return &tailnet{
		suffix:  suffix,
		derpMap: derpMap,
		changed: make(chan struct{}),
		aliases: map[string]netip.Addr{},
	}
}

func (t *tailnet) wakeStreams() {
	close(t.changed)
	t.changed = make(chan struct{})
}

func (t *tailnet) findFunc(match func(*node) bool) *node {
	if i := slices.IndexFunc(t.nodes, match); i >= 0 {
		return t.nodes[i]
	}
	return nil
}

func (t *tailnet) find(label string) (*node, error) {
	if n := t.findFunc(func(n *node) bool { return n.label == label }); n != nil {
		return n, nil
	}
	return nil, fmt.Errorf("no node %q", label)
}

func (t *tailnet) profile(login string) tailcfg.UserProfile {
	if !slices.Contains(t.logins, login) {
		t.logins = append(t.logins, login)
	}
	display, _, _ := strings.Cut(login, "@")
	id := tailcfg.UserID(slices.Index(t.logins, login) + 1)
	return tailcfg.UserProfile{ID: id, LoginName: login, DisplayName: display}
}

// qualify puts a single label under our suffix and leaves other names be.
func (t *tailnet) qualify(name string) string {
	switch {
	case name == "":
		return ""
	case strings.Contains(name, "."):
		return strings.TrimSuffix(name, ".") + "."
	default:
		return name + "." + t.suffix + "."
	}
}

func (n *node) joined() bool  { return !n.key.IsZero() }
func (n *node) online() bool  { return n.streams > 0 }
func (n *node) expired() bool { return !n.expiry.IsZero() }

func (n *node) stableID() tailcfg.StableNodeID {
	return tailcfg.StableNodeID(fmt.Sprintf("nLab%04dCNTRL", n.id))
}

func (n *node) prefixes() []netip.Prefix {
	return []netip.Prefix{
		netip.PrefixFrom(n.addr, 32),
		netip.PrefixFrom(tsaddr.Tailscale4To6(n.addr), 128),
	}
}
