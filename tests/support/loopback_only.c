/* Preloaded into a server and all its children. Logs each address that they bind, connect or send to,
 * and refuses any that is not loopback, so that a regression fails the test without reaching anything. */
#define _GNU_SOURCE
#include <arpa/inet.h>
#include <dlfcn.h>
#include <errno.h>
#include <fcntl.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

static int allowed(const char *call, const struct sockaddr *address) {
    char text[INET6_ADDRSTRLEN];
    if (!address || (address->sa_family != AF_INET && address->sa_family != AF_INET6)) return 1;
    if (address->sa_family == AF_INET)
        inet_ntop(AF_INET, &((const struct sockaddr_in *)address)->sin_addr, text, sizeof text);
    else
        inet_ntop(AF_INET6, &((const struct sockaddr_in6 *)address)->sin6_addr, text, sizeof text);
    int log = open(LOG_PATH, O_WRONLY | O_APPEND | O_CREAT, 0600);
    dprintf(log, "%d %s %s\n", getpid(), call, text);
    close(log);
    if (!strncmp(text, "127.", 4) || !strncmp(text, "::ffff:127.", 11) || !strcmp(text, "::1")) return 1;
    errno = ENETUNREACH;
    return 0;
}

#define REAL(name) ((__typeof__(&name))dlsym(RTLD_NEXT, #name))

int connect(int fd, __CONST_SOCKADDR_ARG to, socklen_t size) {
    return allowed("connect", to.__sockaddr__) ? REAL(connect)(fd, to, size) : -1;
}

int bind(int fd, __CONST_SOCKADDR_ARG to, socklen_t size) {
    return allowed("bind", to.__sockaddr__) ? REAL(bind)(fd, to, size) : -1;
}

ssize_t sendto(int fd, const void *data, size_t count, int flags, __CONST_SOCKADDR_ARG to, socklen_t size) {
    return allowed("sendto", to.__sockaddr__) ? REAL(sendto)(fd, data, count, flags, to, size) : -1;
}
