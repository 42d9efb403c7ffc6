#include "llmc/parallel/socket.h"

#include <errno.h>
#include <fcntl.h>
#include <math.h>
#include <netinet/in.h>
#include <netinet/tcp.h>
#include <poll.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "llmc/base/clock.h"
#include "llmc/base/error.h"

#define DEFAULT_PORT "12345"

llmc_status llmc_resolve(const char *place, struct addrinfo **addresses, llmc_error *error) {
    const char *host = place, *end = place + strlen(place), *colon = strrchr(place, ':');
    const char *port = DEFAULT_PORT;
    if (colon && (colon == strchr(place, ':') || (colon > place && colon[-1] == ']'))) {
        port = colon + 1;
        end = colon;
    }
    if (end - host >= 2 && *host == '[' && end[-1] == ']') host++, end--;
    char name[256], *rest;
    long number = strtol(port, &rest, 10);
    LLMC_REQUIRE(end > host && end - host < (long)sizeof name && !*rest && number > 0 &&
                     number <= UINT16_MAX,
                 error, "\"%s\" is not HOST or HOST:PORT, with a port from 1 to 65535", place);
    snprintf(name, sizeof name, "%.*s", (int)(end - host), host);
    struct addrinfo hints = {.ai_socktype = SOCK_STREAM, .ai_flags = AI_NUMERICSERV};
    int code = getaddrinfo(name, port, &hints, addresses);
    if (code == 0) return LLMC_OK;
    return LLMC_FAIL(error, LLMC_ERROR_DEVICE, "%s: %s", place, gai_strerror(code));
}

bool llmc_is_loopback(const struct addrinfo *addresses) {
    const void *address = addresses->ai_addr;
    if (addresses->ai_family == AF_INET6) {
        return IN6_IS_ADDR_LOOPBACK(&((const struct sockaddr_in6 *)address)->sin6_addr);
    }
    return ntohl(((const struct sockaddr_in *)address)->sin_addr.s_addr) >> 24 == IN_LOOPBACKNET;
}

static int await(int socket, short event, double deadline) {
    for (;;) {
        double left = deadline - llmc_seconds();
        int milliseconds = (int)ceil(1e3 * fmin(fmax(left, 0), 60));
        int ready = poll(&(struct pollfd){socket, event, 0}, 1, milliseconds);
        if (ready > 0) return 0;
        if (ready < 0 && errno != EINTR) return errno;
        if (left <= 0) return ETIMEDOUT;
    }
}

static int configure(int socket) {
    if (socket < 0) return socket;
    int on = 1;
    setsockopt(socket, SOL_SOCKET, SO_REUSEADDR, &on, sizeof on);
    setsockopt(socket, IPPROTO_TCP, TCP_NODELAY, &on, sizeof on);
    fcntl(socket, F_SETFL, O_NONBLOCK);
    fcntl(socket, F_SETFD, FD_CLOEXEC);
    return socket;
}

static void discard(int socket, int cause) {
    close(socket);
    errno = cause;
}

int llmc_listen(const struct addrinfo *addresses) {
    for (const struct addrinfo *at = addresses; at; at = at->ai_next) {
        int made = configure(socket(at->ai_family, SOCK_STREAM, 0));
        if (made < 0) continue;
        if (bind(made, at->ai_addr, at->ai_addrlen) == 0 && listen(made, SOMAXCONN) == 0) {
            return made;
        }
        discard(made, errno);
    }
    return -1;
}

int llmc_connect(const struct addrinfo *addresses, double deadline) {
    for (const struct addrinfo *at = addresses; at; at = at->ai_next) {
        int made = configure(socket(at->ai_family, SOCK_STREAM, 0));
        if (made < 0) continue;
        int cause = connect(made, at->ai_addr, at->ai_addrlen) == 0 ? 0 : errno;
        if (cause == EINPROGRESS) {
            cause = await(made, POLLOUT, deadline);
            if (!cause) getsockopt(made, SOL_SOCKET, SO_ERROR, &cause, &(socklen_t){sizeof cause});
        }
        if (!cause) return made;
        discard(made, cause);
    }
    return -1;
}

int llmc_accept(int listener, double deadline) {
    for (;;) {
        errno = await(listener, POLLIN, deadline);
        if (errno) return -1;
        int made = accept(listener, NULL, NULL);
        if (made >= 0 || (errno != EAGAIN && errno != EINTR && errno != ECONNABORTED)) {
            return configure(made);
        }
    }
}

static int transfer(int socket, short event, char *bytes, size_t size, double deadline) {
    while (size > 0) {
        ssize_t moved = event == POLLOUT ? send(socket, bytes, size, MSG_NOSIGNAL)
                                         : recv(socket, bytes, size, 0);
        if (moved == 0) return ECONNRESET;
        if (moved > 0) {
            bytes += moved;
            size -= (size_t)moved;
            continue;
        }
        int cause = errno == EAGAIN || errno == EINTR ? await(socket, event, deadline) : errno;
        if (cause) return cause;
    }
    return 0;
}

int llmc_send(int socket, const void *bytes, size_t size, double deadline) {
    return transfer(socket, POLLOUT, (char *)bytes, size, deadline);
}

int llmc_receive(int socket, void *bytes, size_t size, double deadline) {
    return transfer(socket, POLLIN, bytes, size, deadline);
}
