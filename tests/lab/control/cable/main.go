// Command cable makes two TAP devices and passes each one's frames to the other
// after a delay. It stands in for netem, which not every kernel has.
package main

import (
	"flag"
	"log"
	"os"
	"time"

	"golang.org/x/sys/unix"
)

func main() {
	roundTrip := flag.Duration("round-trip", 0, "the delay of both directions together")
	flag.Parse()
	if flag.NArg() != 2 {
		log.Fatal("give the names of the two devices")
	}
	a, b := tap(flag.Arg(0)), tap(flag.Arg(1))
	go carry(a, b, *roundTrip/2)
	carry(b, a, *roundTrip/2)
}

func tap(name string) *os.File {
	fd, err := unix.Open("/dev/net/tun", unix.O_RDWR, 0)
	check(err)
	request, err := unix.NewIfreq(name)
	check(err)
	request.SetUint16(unix.IFF_TAP | unix.IFF_NO_PI)
	check(unix.IoctlIfreq(fd, unix.TUNSETIFF, request))
	return os.NewFile(uintptr(fd), name)
}

func carry(from, to *os.File, delay time.Duration) {
	type frame struct {
		bytes []byte
		due   time.Time
	}
	inFlight := make(chan frame, 1<<14)
	go func() {
		for f := range inFlight {
			time.Sleep(time.Until(f.due))
			// A device that is down loses the frame, as a cable would.
			_, _ = to.Write(f.bytes)
		}
	}()
	for {
		bytes := make([]byte, 2048)
		size, err := from.Read(bytes)
		check(err)
		inFlight <- frame{bytes[:size], time.Now().Add(delay)}
	}
}

func check(err error) {
	if err != nil {
		log.Fatal(err)
	}
}
