package main

import (
	"maps"
	"slices"

	"tailscale.com/tailcfg"
)

// fullMap is the whole tailnet as self should see it.
func (t *tailnet) fullMap(self *node) *tailcfg.MapResponse {
	m := &tailcfg.MapResponse{
		Node:         t.describe(self),
		DERPMap:      t.derpMap,
		Domain:       "example.com",
		DNSConfig:    t.dnsConfig(),
		PacketFilter: t.packetFilter(self),
	}
	if self.name == "" {
		// A guest is nameless to us, but has a name in its own tailnet.
		m.Node.Name = self.label + ".guest.example."
	}
	for _, n := range t.nodes {
		if !n.joined() {
			continue
		}
		if n != self {
			m.Peers = append(m.Peers, t.describe(n))
		}
		if profile := t.profile(n.login); !hasUser(m, profile.ID) {
			m.UserProfiles = append(m.UserProfiles, profile)
		}
	}
	return m
}

func hasUser(m *tailcfg.MapResponse, id tailcfg.UserID) bool {
	return slices.ContainsFunc(m.UserProfiles, func(p tailcfg.UserProfile) bool { return p.ID == id })
}

func (t *tailnet) describe(n *node) *tailcfg.Node {
	hostinfo := n.hostinfo.Clone()
	hostinfo.ShareeNode = n.name == ""
	d := &tailcfg.Node{
		ID:                n.id,
		StableID:          n.stableID(),
		Name:              n.name,
		User:              t.profile(n.login).ID,
		Tags:              n.tags,
		Key:               n.key,
		KeyExpiry:         n.expiry,
		Expired:           n.expired(),
		DiscoKey:          n.disco,
		Addresses:         n.prefixes(),
		AllowedIPs:        n.prefixes(),
		Endpoints:         n.endpoints,
		HomeDERP:          n.homeDERP,
		Hostinfo:          hostinfo.View(),
		Cap:               n.version,
		Online:            new(n.online()),
		MachineAuthorized: true,
	}
	if !n.lastSeen.IsZero() {
		d.LastSeen = new(n.lastSeen)
	}
	return d
}

// packetFilter says who may connect to self, and with which capabilities.
// Self is among the sources, so the list is never empty: that would mean
// "unchanged".
func (t *tailnet) packetFilter(self *node) []tailcfg.FilterRule {
	var rules []tailcfg.FilterRule
	for _, source := range t.nodes {
		var ips []string
		for _, p := range source.prefixes() {
			ips = append(ips, p.String())
		}
		if !self.blocked[source] {
			everywhere := tailcfg.NetPortRange{IP: "*", Ports: tailcfg.PortRangeAny}
			rules = append(rules, tailcfg.FilterRule{SrcIPs: ips, DstPorts: []tailcfg.NetPortRange{everywhere}})
		}
		if caps := self.grants[source]; len(caps) > 0 {
			grant := tailcfg.CapGrant{Dsts: self.prefixes(), CapMap: maps.Clone(caps)}
			rules = append(rules, tailcfg.FilterRule{SrcIPs: ips, CapGrant: []tailcfg.CapGrant{grant}})
		}
	}
	return rules
}

func (t *tailnet) dnsConfig() *tailcfg.DNSConfig {
	c := &tailcfg.DNSConfig{Proxied: true, Domains: []string{t.suffix}}
	for _, name := range slices.Sorted(maps.Keys(t.aliases)) {
		c.ExtraRecords = append(c.ExtraRecords, tailcfg.DNSRecord{Name: name, Value: t.aliases[name].String()})
	}
	return c
}
