package main

import (
	"context"
	"log"
	"slices"
	"time"

	"tailscale.com/tailcfg"
	"tailscale.com/tstest/integration/testcontrol"
)

// tailscaled drops a stream that has been silent for two minutes.
const keepAlive = 50 * time.Second

// serveMap answers a map request: either a node's report about itself, or the
// stream on which it hears of the others.
func (t *tailnet) serveMap(ctx context.Context, w testcontrol.MapStreamWriter, req *tailcfg.MapRequest) {
	n := t.checkIn(req)
	if n == nil {
		log.Printf("map request from unknown node %v", req.NodeKey.ShortString())
		return
	}
	if !req.Stream {
		return
	}
	t.countStream(n, +1)
	defer t.countStream(n, -1)

	var sent *tailcfg.MapResponse
	for {
		now, changed := t.snapshot(n)
		if now == nil {
			return
		}
		if d := delta(sent, now); d != nil && w.SendMapMessage(d) != nil {
			return
		}
		sent = now
		select {
		case <-ctx.Done():
			return
		case <-changed:
		case <-time.After(keepAlive):
			if w.SendMapMessage(&tailcfg.MapResponse{KeepAlive: true}) != nil {
				return
			}
		}
	}
}

// checkIn finds the node behind a request and stores what it reports. A new key
// claims the node that was added with its hostname and has not joined yet.
func (t *tailnet) checkIn(req *tailcfg.MapRequest) *node {
	if req.Hostinfo == nil {
		return nil
	}
	t.mu.Lock()
	defer t.mu.Unlock()
	n := t.findFunc(func(n *node) bool { return n.key == req.NodeKey })
	if n == nil {
		n = t.findFunc(func(n *node) bool { return !n.joined() && n.hostname == req.Hostinfo.Hostname })
	}
	if n == nil {
		return nil
	}
	// A stream's request is read-only, and may be older than the last report.
	if req.Stream && n.joined() {
		return n
	}
	n.key, n.disco, n.version = req.NodeKey, req.DiscoKey, req.Version
	// A restarted node reports before it knows its endpoints or its relay. Peers
	// keep the last ones, or their first handshake would have nowhere to go.
	if len(req.Endpoints) > 0 {
		n.endpoints = slices.Clone(req.Endpoints)
	}
	n.hostinfo = req.Hostinfo.Clone()
	if netinfo := n.hostinfo.NetInfo; netinfo != nil && netinfo.PreferredDERP != 0 {
		n.homeDERP = netinfo.PreferredDERP
	}
	// Peers get HomeDERP instead, and are spared an update for each new latency.
	n.hostinfo.NetInfo = nil
	t.wakeStreams()
	return n
}

func (t *tailnet) countStream(n *node, change int) {
	t.mu.Lock()
	defer t.mu.Unlock()
	n.streams += change
	if !n.online() {
		n.lastSeen = time.Now().UTC().Truncate(time.Second)
	}
	t.wakeStreams()
}

// snapshot returns n's map, or nil if n was removed, and a channel that closes
// when the map may be out of date.
func (t *tailnet) snapshot(n *node) (*tailcfg.MapResponse, <-chan struct{}) {
	t.mu.Lock()
	defer t.mu.Unlock()
	if !slices.Contains(t.nodes, n) {
		return nil, nil
	}
	return t.fullMap(n), t.changed
}
