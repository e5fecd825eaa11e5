package main

import (
	"context"
	"log"
	"net"
	"net/http"
	"net/http/httptest"

	"tailscale.com/derp/derpserver"
	"tailscale.com/net/stunserver"
	"tailscale.com/tailcfg"
	"tailscale.com/types/key"
)

// startRelay serves DERP and STUN on ip and returns the map that names them.
func startRelay(ip string) (*tailcfg.DERPMap, error) {
	anyPort := net.JoinHostPort(ip, "0")
	stun := stunserver.New(context.Background())
	if err := stun.Listen(anyPort); err != nil {
		return nil, err
	}
	go func() { log.Fatal(stun.Serve()) }()

	listener, err := net.Listen("tcp", anyPort)
	if err != nil {
		return nil, err
	}
	// httptest brings a self-signed certificate and, as DERP needs, HTTP/1 only.
	derp := &httptest.Server{
		Listener: listener,
		Config:   &http.Server{Handler: derpserver.Handler(derpserver.New(key.NewNode(), log.Printf))},
	}
	derp.StartTLS()

	region := &tailcfg.DERPRegion{RegionID: 1, RegionCode: "lab", RegionName: "Lab"}
	region.Nodes = []*tailcfg.DERPNode{{
		Name:             "1a",
		RegionID:         region.RegionID,
		HostName:         ip,
		IPv4:             ip,
		IPv6:             "none",
		DERPPort:         listener.Addr().(*net.TCPAddr).Port,
		STUNPort:         stun.LocalAddr().(*net.UDPAddr).Port,
		InsecureForTests: true,
	}}
	return &tailcfg.DERPMap{
		Regions:            map[tailcfg.DERPRegionID]*tailcfg.DERPRegion{region.RegionID: region},
		OmitDefaultRegions: true,
	}, nil
}
