// Non-blocking TCP sockets whose waits end at a deadline, in llmc_seconds.
#ifndef LLMC_PARALLEL_SOCKET_H
#define LLMC_PARALLEL_SOCKET_H

#include <netdb.h>

#include "llmc/ops.h"

// `place` is HOST, HOST:PORT or [IPV6]:PORT. The caller frees the list with freeaddrinfo.
llmc_status llmc_resolve(const char *place, struct addrinfo **addresses, llmc_error *error);
// Whether the first address, on which a listener would bind, is within this machine.
bool llmc_is_loopback(const struct addrinfo *addresses);

// These give a socket, or -1 and errno. The first two take the first address that works.
int llmc_listen(const struct addrinfo *addresses);
int llmc_connect(const struct addrinfo *addresses, double deadline);
int llmc_accept(int listener, double deadline);

// These give 0 or an errno: ETIMEDOUT at the deadline, ECONNRESET when the peer has gone.
int llmc_send(int socket, const void *bytes, size_t size, double deadline);
int llmc_receive(int socket, void *bytes, size_t size, double deadline);

#endif
