package main

import (
	"reflect"

	"tailscale.com/tailcfg"
)

// delta is the message that takes a client from one full map to the next, or
// nil if they are equal. Hosted control sends deltas, and tailscaled reports
// them on its bus differently from full maps.
func delta(old, now *tailcfg.MapResponse) *tailcfg.MapResponse {
	if old == nil {
		return now
	}
	d := &tailcfg.MapResponse{}
	if !old.Node.Equal(now.Node) {
		d.Node = now.Node
	}
	if !reflect.DeepEqual(old.DNSConfig, now.DNSConfig) {
		d.DNSConfig = now.DNSConfig
	}
	if !reflect.DeepEqual(old.PacketFilter, now.PacketFilter) {
		d.PacketFilter = now.PacketFilter
	}

	gone := map[tailcfg.NodeID]*tailcfg.Node{}
	for _, p := range old.Peers {
		gone[p.ID] = p
	}
	for _, p := range now.Peers {
		if before := gone[p.ID]; !p.Equal(before) {
			if onlyPresenceDiffers(before, p) {
				patch := &tailcfg.PeerChange{NodeID: p.ID, Online: p.Online, LastSeen: p.LastSeen}
				d.PeersChangedPatch = append(d.PeersChangedPatch, patch)
			} else {
				d.PeersChanged = append(d.PeersChanged, p)
			}
		}
		delete(gone, p.ID)
	}
	for id := range gone {
		d.PeersRemoved = append(d.PeersRemoved, id)
	}
	for _, p := range now.UserProfiles {
		if !hasUser(old, p.ID) {
			d.UserProfiles = append(d.UserProfiles, p)
		}
	}

	if reflect.ValueOf(*d).IsZero() {
		return nil
	}
	return d
}

func onlyPresenceDiffers(before, after *tailcfg.Node) bool {
	if before == nil {
		return false
	}
	patched := before.Clone()
	patched.Online, patched.LastSeen = after.Online, after.LastSeen
	return patched.Equal(after)
}
