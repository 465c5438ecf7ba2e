/* Unix sockets that carry file descriptors. No call blocks but gc_await_input, and each gives the
 * negative of errno on a failure. The names are abstract, so a killed process leaves no file. */
#ifndef GPUCOMM_SOCKETS_H
#define GPUCOMM_SOCKETS_H

#include <errno.h>
#include <poll.h>
#include <stddef.h>
#include <string.h>
#include <sys/socket.h>
#include <sys/un.h>
#include <unistd.h>

typedef union { struct cmsghdr header; char room[CMSG_SPACE(sizeof(int))]; } gc_ancillary;

/* Gives the socket if `is_sound`, and else closes it. */
static inline int gc_socket_or_error(int fd, int is_sound)
{
    int error = errno;
    if (!is_sound && fd >= 0) close(fd);
    return is_sound ? fd : -error;
}

static inline int gc_is_same_user(int fd)
{
    struct ucred peer;
    socklen_t size = sizeof(peer);
    if (getsockopt(fd, SOL_SOCKET, SO_PEERCRED, &peer, &size) != 0) return 0;
    errno = EACCES;
    return peer.uid == geteuid();
}

/* A socket that listens on that short name, or one connected to a process of this user there. */
static inline int gc_open_socket(const char *name, int listens)
{
    struct sockaddr_un where = {.sun_family = AF_UNIX};
    size_t length = strlen(name);
    memcpy(where.sun_path + 1, name, length);
    socklen_t size = (socklen_t)(offsetof(struct sockaddr_un, sun_path) + 1 + length);
    int fd = socket(AF_UNIX, SOCK_SEQPACKET | SOCK_NONBLOCK | SOCK_CLOEXEC, 0);
    if (fd < 0) return -errno;
    struct sockaddr *address = (struct sockaddr *)&where;
    if (listens) return gc_socket_or_error(fd, !bind(fd, address, size) && !listen(fd, SOMAXCONN));
    return gc_socket_or_error(fd, !connect(fd, address, size) && gc_is_same_user(fd));
}

/* Turns other users away. */
static inline int gc_accept(int listener)
{
    int fd = accept4(listener, NULL, NULL, SOCK_NONBLOCK | SOCK_CLOEXEC);
    return gc_socket_or_error(fd, fd >= 0 && gc_is_same_user(fd));
}

/* The peer sees the end even if a forked child still has the socket. */
static inline void gc_hang_up(int fd)
{
    shutdown(fd, SHUT_RDWR);
    close(fd);
}

/* One message, with a descriptor unless that is -1. */
static inline int gc_send(int fd, const void *content, size_t size, int descriptor)
{
    gc_ancillary ancillary = {{.cmsg_len = CMSG_LEN(sizeof(int)), .cmsg_level = SOL_SOCKET,
                               .cmsg_type = SCM_RIGHTS}};
    struct iovec part = {(void *)content, size};
    struct msghdr message = {.msg_iov = &part, .msg_iovlen = 1};
    if (descriptor >= 0) {
        memcpy(CMSG_DATA(&ancillary.header), &descriptor, sizeof(int));
        message.msg_control = &ancillary;
        message.msg_controllen = CMSG_LEN(sizeof(int));
    }
    return sendmsg(fd, &message, MSG_NOSIGNAL) < 0 ? -errno : 0;
}

/* One message of exactly that size. With `descriptor`, it takes one in if the message has one, and
 * else leaves -1 there. The kernel closes any other. */
static inline int gc_receive(int fd, void *content, size_t size, int *descriptor)
{
    gc_ancillary ancillary = {{0}};
    struct iovec part = {content, size};
    struct msghdr message = {.msg_iov = &part, .msg_iovlen = 1};
    int arrived = -1;
    if (descriptor != NULL) {
        message.msg_control = &ancillary;
        message.msg_controllen = CMSG_LEN(sizeof(int));
    }
    ssize_t length = recvmsg(fd, &message, MSG_CMSG_CLOEXEC);
    if (length < 0) return -errno;
    if (message.msg_controllen && ancillary.header.cmsg_type == SCM_RIGHTS)
        memcpy(&arrived, CMSG_DATA(&ancillary.header), sizeof(int));
    if ((size_t)length != size || message.msg_flags & (MSG_TRUNC | MSG_CTRUNC)) {
        if (arrived >= 0) close(arrived);
        if (length == 0) return -ECONNRESET;
        return arrived < 0 && message.msg_flags & MSG_CTRUNC ? -EMFILE : -EPROTO;
    }
    if (descriptor != NULL) *descriptor = arrived;
    return 0;
}

/* 1 once there is a message or a hang-up; 0 after that time. */
static inline int gc_await_input(int fd, double seconds)
{
    struct pollfd watched = {fd, POLLIN, 0};
    int ready = poll(&watched, 1, seconds < 0 ? 0 : seconds > 1e6 ? 1000000000 : 1 + 1e3 * seconds);
    return ready < 0 ? -errno : ready;
}

#endif
