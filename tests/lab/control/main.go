// Command control is the coordination server of the test lab. It serves
// Tailscale's control protocol, DERP and STUN on one address, and takes an
// admin's commands as JSON over HTTP on a Unix socket.
package main

import (
	"flag"
	"fmt"
	"log"
	"net"
	"net/http"

	"tailscale.com/tstest/integration/testcontrol"
)

func main() {
	listen := flag.String("listen", "", "IP:PORT for the control protocol; DERP and STUN share the IP")
	socket := flag.String("socket", "", "Unix socket for commands")
	suffix := flag.String("suffix", "", "MagicDNS suffix")
	flag.Parse()
	if *listen == "" || *socket == "" || *suffix == "" {
		log.Fatal("-listen, -socket and -suffix are required")
	}
	log.Fatal(serve(*listen, *socket, *suffix))
}

func serve(listen, socket, suffix string) error {
	nodes, err := net.Listen("tcp", listen)
	if err != nil {
		return err
	}
	derpMap, err := startRelay(nodes.Addr().(*net.TCPAddr).IP.String())
	if err != nil {
		return fmt.Errorf("relay: %w", err)
	}
	t := newTailnet(suffix, derpMap)

	// testcontrol does the Noise handshake and registration only. Its maps have
	// fixed logins and addresses, so ours replace them.
	protocol := &testcontrol.Server{ExplicitBaseURL: "http://" + listen, AltMapStream: t.serveMap}
	// It also panics on a path it does not know.
	mux := http.NewServeMux()
	mux.Handle("/key", protocol)
	mux.Handle("/ts2021", protocol)

	// Opened last: once this socket answers, everything is ready.
	admin, err := net.Listen("unix", socket)
	if err != nil {
		return err
	}
	failed := make(chan error, 2)
	go func() { failed <- http.Serve(nodes, mux) }()
	go func() { failed <- http.Serve(admin, t.adminAPI()) }()
	return <-failed
}
