// Rendezvous and host collectives by TCP: each rank connects to rank 0, which relays everything.
#include <errno.h>
#include <math.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "llmc/base/clock.h"
#include "llmc/base/error.h"
#include "llmc/parallel/socket.h"
#include "llmc/parallel/transport.h"

#define HANDSHAKE "llmc:1"
#define HANDSHAKE_SECONDS 5.0
#define RETRY_SECONDS 0.05

typedef struct handshake {
    char text[8];
    int32_t rank, ranks;
} handshake;

typedef struct tcp_transport {
    llmc_transport base;
    double timeout;
    int sockets[]; // by rank, or -1
} tcp_transport;

static llmc_status check(const tcp_transport *tcp, int32_t peer, int cause, llmc_error *error) {
    if (!cause) return LLMC_OK;
    if (cause == ETIMEDOUT) {
        return LLMC_FAIL(error, LLMC_ERROR_DEVICE, "rank %d has not answered for %g s", (int)peer,
                         tcp->timeout);
    }
    return LLMC_FAIL(error, LLMC_ERROR_DEVICE, "rank %d has ended: %s", (int)peer, strerror(cause));
}

static llmc_status all_gather(llmc_transport *transport, char *all, size_t bytes,
                              llmc_error *error) {
    const tcp_transport *tcp = (tcp_transport *)transport;
    const int *sockets = tcp->sockets;
    size_t all_bytes = (size_t)transport->ranks * bytes;
    double deadline = llmc_seconds() + tcp->timeout;
    if (transport->rank > 0) {
        int cause = llmc_send(sockets[0], all + (size_t)transport->rank * bytes, bytes, deadline);
        if (!cause) cause = llmc_receive(sockets[0], all, all_bytes, deadline);
        return check(tcp, 0, cause, error);
    }
    for (int32_t peer = 1; peer < transport->ranks; peer++) {
        int cause = llmc_receive(sockets[peer], all + (size_t)peer * bytes, bytes, deadline);
        LLMC_TRY(check(tcp, peer, cause, error));
    }
    for (int32_t peer = 1; peer < transport->ranks; peer++) {
        LLMC_TRY(check(tcp, peer, llmc_send(sockets[peer], all, all_bytes, deadline), error));
    }
    return LLMC_OK;
}

static llmc_status start(llmc_transport *transport, const llmc_collective *op, void *stream,
                         llmc_error *error) {
    (void)stream;
    return llmc_run_by_all_gather(transport, all_gather, op, error);
}

static void close_tcp(llmc_transport *transport, bool together) {
    (void)together;
    tcp_transport *tcp = (tcp_transport *)transport;
    for (int32_t peer = 0; peer < transport->ranks; peer++) {
        if (tcp->sockets[peer] >= 0) close(tcp->sockets[peer]);
    }
    free(tcp);
}

// Takes the socket. One that is not llmc's, such as a port scanner's, is dropped.
static llmc_status accept_rank(tcp_transport *tcp, int socket, double deadline, llmc_error *error) {
    handshake from;
    deadline = fmin(deadline, llmc_seconds() + HANDSHAKE_SECONDS);
    bool is_ours = llmc_receive(socket, &from, sizeof from, deadline) == 0 &&
                   memcmp(from.text, HANDSHAKE, sizeof HANDSHAKE) == 0;
    if (is_ours && from.ranks == tcp->base.ranks && from.rank > 0 && from.rank < from.ranks &&
        tcp->sockets[from.rank] < 0) {
        tcp->sockets[from.rank] = socket;
        return LLMC_OK;
    }
    close(socket);
    LLMC_REQUIRE(!is_ours, error,
                 "a process came as rank %d of %d, but this run has %d ranks, each of them once",
                 (int)from.rank, (int)from.ranks, (int)tcp->base.ranks);
    return LLMC_OK;
}

static llmc_status accept_ranks(tcp_transport *tcp, int listener, const char *place,
                                llmc_error *error) {
    double deadline = llmc_seconds() + tcp->timeout;
    for (int32_t awaited = 1; awaited < tcp->base.ranks; awaited++) {
        while (tcp->sockets[awaited] < 0) {
            int socket = llmc_accept(listener, deadline);
            if (socket < 0) {
                return LLMC_FAIL(error, LLMC_ERROR_DEVICE,
                                 "rank %d did not arrive at %s within %g s: %s", (int)awaited,
                                 place, tcp->timeout, strerror(errno));
            }
            LLMC_TRY(accept_rank(tcp, socket, deadline, error));
        }
    }
    return LLMC_OK;
}

static llmc_status serve_rendezvous(tcp_transport *tcp, const struct addrinfo *addresses,
                                    const char *place, llmc_error *error) {
    int listener = llmc_listen(addresses);
    if (listener < 0) {
        return LLMC_FAIL(error, LLMC_ERROR_DEVICE,
                         "cannot listen on %s: %s; give another HOST:PORT", place, strerror(errno));
    }
    llmc_status status = accept_ranks(tcp, listener, place, error);
    close(listener);
    if (status == LLMC_ERROR_DEVICE && error && llmc_is_loopback(addresses)) {
        llmc_set_message(error, "%s. That is a loopback address, which no other machine reaches",
                         error->message);
    }
    return status;
}

static llmc_status join_rendezvous(tcp_transport *tcp, const struct addrinfo *addresses,
                                   const char *place, llmc_error *error) {
    double deadline = llmc_seconds() + tcp->timeout;
    while ((tcp->sockets[0] = llmc_connect(addresses, deadline)) < 0) {
        if (llmc_seconds() >= deadline) {
            return LLMC_FAIL(error, LLMC_ERROR_DEVICE,
                             "rank 0 did not arrive at %s within %g s: %s", place, tcp->timeout,
                             strerror(errno));
        }
        llmc_sleep(RETRY_SECONDS);
    }
    handshake own = {HANDSHAKE, tcp->base.rank, tcp->base.ranks};
    return check(tcp, 0, llmc_send(tcp->sockets[0], &own, sizeof own, deadline), error);
}

llmc_status llmc_tcp_open(const llmc_group_options *options, llmc_transport **opened,
                          llmc_error *error) {
    tcp_transport *tcp = malloc(sizeof *tcp + (size_t)options->ranks * sizeof *tcp->sockets);
    if (!tcp) return LLMC_NO_MEMORY(error);
    tcp->base = (llmc_transport){options->rank, options->ranks, start, .close = close_tcp};
    tcp->timeout = options->timeout_seconds;
    for (int32_t peer = 0; peer < options->ranks; peer++) tcp->sockets[peer] = -1;
    *opened = &tcp->base;

    struct addrinfo *addresses;
    LLMC_TRY(llmc_resolve(options->place, &addresses, error));
    llmc_status status = options->rank == 0
                             ? serve_rendezvous(tcp, addresses, options->place, error)
                             : join_rendezvous(tcp, addresses, options->place, error);
    freeaddrinfo(addresses);
    return status;
}
