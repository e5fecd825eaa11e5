package main

import (
	"fmt"
	"net/netip"
	"slices"
	"time"

	"tailscale.com/net/tsaddr"
	"tailscale.com/tailcfg"
)

const (
	defaultLogin = "alice@example.com"
	taggedLogin  = "tagged-devices"
)

type nodeArgs struct{ Node string }

// setArgs holds what an admin can change. An absent field stays as it is.
type setArgs struct {
	Node string
	User *string
	Tags *[]string
	Name *string
	IP   *netip.Addr
}

type addArgs struct {
	setArgs
	Hostname string
	Socket   string
}

// add declares a node before its tailscaled starts, so that peers never see it
// with any identity but the one asked for.
func (t *tailnet) add(args addArgs) error {
	if _, err := t.find(args.Node); err == nil {
		return fmt.Errorf("node %q exists", args.Node)
	}
	t.lastID++
	n := &node{
		label:    args.Node,
		socket:   args.Socket,
		id:       t.lastID,
		hostname: args.Hostname,
		login:    defaultLogin,
		blocked:  map[*node]bool{},
		grants:   map[*node]tailcfg.PeerCapMap{},
	}
	if args.Name == nil {
		args.Name = &args.Node
	}
	if args.IP == nil {
		addr := netip.AddrFrom4([4]byte{100, 64, byte(n.id >> 8), byte(n.id)})
		for t.holder(addr) != nil {
			addr = addr.Next()
		}
		args.IP = &addr
	}
	if err := t.configure(n, args.setArgs); err != nil {
		return err
	}
	t.nodes = append(t.nodes, n)
	return nil
}

func (t *tailnet) set(args setArgs) error {
	n, err := t.find(args.Node)
	if err != nil {
		return err
	}
	return t.configure(n, args)
}

func (t *tailnet) configure(n *node, args setArgs) error {
	// No real control gives a name out twice, and tailscaled's DNS relies on that.
	if args.Name != nil && *args.Name != "" {
		name := t.qualify(*args.Name)
		if holder := t.findFunc(func(n *node) bool { return n.name == name }); holder != nil && holder != n {
			return fmt.Errorf("%s belongs to %q", name, holder.label)
		}
	}
	if args.IP != nil {
		if !tsaddr.CGNATRange().Contains(*args.IP) {
			return fmt.Errorf("%v is not in %v", *args.IP, tsaddr.CGNATRange())
		}
		if holder := t.holder(*args.IP); holder != nil && holder != n {
			return fmt.Errorf("%v belongs to %q", *args.IP, holder.label)
		}
		n.addr = *args.IP
	}
	if args.Name != nil {
		n.name = t.qualify(*args.Name)
	}
	// Tags displace the owner, as on Tailscale. Naming a user as well keeps one,
	// as Headscale did up to 0.27.
	if args.Tags != nil {
		n.tags = *args.Tags
		if len(n.tags) > 0 {
			n.login = taggedLogin
		} else if n.login == taggedLogin {
			n.login = defaultLogin
		}
	}
	if args.User != nil {
		n.login = *args.User
	}
	return nil
}

func (t *tailnet) holder(addr netip.Addr) *node {
	return t.findFunc(func(n *node) bool { return n.addr == addr })
}

func (t *tailnet) expire(args nodeArgs) error {
	n, err := t.find(args.Node)
	if err != nil {
		return err
	}
	n.expiry = time.Now().UTC().Add(-time.Hour).Truncate(time.Second)
	return nil
}

func (t *tailnet) remove(args nodeArgs) error {
	n, err := t.find(args.Node)
	if err != nil {
		return err
	}
	t.nodes = slices.DeleteFunc(t.nodes, func(other *node) bool { return other == n })
	return nil
}
