package main

import (
	"errors"

	"tailscale.com/tailcfg"
)

type grantArgs struct {
	From []string
	To   string
	App  tailcfg.PeerCapMap // as "app" in a policy file
}

// grant replaces what the sources may do at the destination. An empty App
// revokes it.
func (t *tailnet) grant(args grantArgs) error {
	to, err := t.find(args.To)
	if err != nil {
		return err
	}
	sources := make([]*node, len(args.From))
	for i, label := range args.From {
		if sources[i], err = t.find(label); err != nil {
			return err
		}
	}
	for _, from := range sources {
		to.grants[from] = args.App
	}
	return nil
}

type blockArgs struct {
	From, To string
	Blocked  bool
}

// block stops new connections in one direction. Replies still pass.
func (t *tailnet) block(args blockArgs) error {
	from, err := t.find(args.From)
	if err != nil {
		return err
	}
	to, err := t.find(args.To)
	if err != nil {
		return err
	}
	if from == to {
		return errors.New("a node cannot be blocked from itself")
	}
	to.blocked[from] = args.Blocked
	return nil
}

type aliasArgs struct{ Name, Node string }

// alias sets an extra DNS record to the address that a node has now.
func (t *tailnet) alias(args aliasArgs) error {
	if args.Name == "" {
		return errors.New("an alias needs a name")
	}
	n, err := t.find(args.Node)
	if err != nil {
		return err
	}
	t.aliases[t.qualify(args.Name)] = n.addr
	return nil
}
