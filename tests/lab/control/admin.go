package main

import (
	"encoding/json"
	"net/http"
)

func (t *tailnet) adminAPI() http.Handler {
	mux := http.NewServeMux()
	mux.Handle("POST /add", command(t, t.add))
	mux.Handle("POST /set", command(t, t.set))
	mux.Handle("POST /expire", command(t, t.expire))
	mux.Handle("POST /remove", command(t, t.remove))
	mux.Handle("POST /grant", command(t, t.grant))
	mux.Handle("POST /block", command(t, t.block))
	mux.Handle("POST /alias", command(t, t.alias))
	mux.HandleFunc("GET /nodes/{label}", t.serveNode)
	mux.HandleFunc("GET /settled", t.serveSettled)
	return mux
}

// command decodes a request, applies it under the lock and tells the nodes.
func command[Args any](t *tailnet, apply func(Args) error) http.HandlerFunc {
	return func(w http.ResponseWriter, r *http.Request) {
		var args Args
		decoder := json.NewDecoder(r.Body)
		decoder.DisallowUnknownFields()
		err := decoder.Decode(&args)
		if err == nil {
			t.mu.Lock()
			err = apply(args)
			t.wakeStreams()
			t.mu.Unlock()
		}
		if err != nil {
			http.Error(w, err.Error(), http.StatusBadRequest)
		}
	}
}

func (t *tailnet) serveNode(w http.ResponseWriter, r *http.Request) {
	t.mu.Lock()
	defer t.mu.Unlock()
	n, err := t.find(r.PathValue("label"))
	if err != nil {
		http.Error(w, err.Error(), http.StatusNotFound)
		return
	}
	json.NewEncoder(w).Encode(map[string]any{
		"id":      n.stableID(),
		"ip":      n.addr,
		"ip6":     n.prefixes()[1].Addr(),
		"online":  n.online(),
		"expired": n.expired(),
	})
}
