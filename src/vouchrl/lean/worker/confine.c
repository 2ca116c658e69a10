/* Forks for the worker: made, confined, limited and read from. Linux only. */
#define _GNU_SOURCE
#include <errno.h>
#include <fcntl.h>
#include <lean/lean.h>
#include <linux/audit.h>
#include <linux/filter.h>
#include <linux/seccomp.h>
#include <poll.h>
#include <pthread.h>
#include <sched.h>
#include <signal.h>
#include <stdatomic.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/prctl.h>
#include <sys/resource.h>
#include <sys/socket.h>
#include <sys/syscall.h>
#include <sys/wait.h>
#include <time.h>
#include <unistd.h>

#if defined(__x86_64__)
#define ARCHITECTURE AUDIT_ARCH_X86_64
#elif defined(__aarch64__)
#define ARCHITECTURE AUDIT_ARCH_AARCH64
#else
#error "the worker runs on x86-64 and AArch64"
#endif

/* How a fork ended. Fork.lean reads these, and process.py reads 100 more as the worker's own exit status. */
enum { ENDED, OUT_OF_TIME, OUT_OF_MEMORY, KILLED };
enum { LOOK_MS = 20, CHANNEL = 3, LARGEST_FRAME = 256 << 20, MOST_GROWTH = 96 << 20 };

/* One fork elaborates statements, and another candidates. */
static struct { pid_t process; int channel, passed; } forks[2];
static atomic_bool is_waiting;
static _Atomic int64_t deadline_ms, most_bytes;

static int64_t now_ms(void) {
    struct timespec time;
    clock_gettime(CLOCK_MONOTONIC, &time);
    return time.tv_sec * 1000 + time.tv_nsec / 1000000;
}

/* Resident memory that no file backs. Lean reserves far more than it uses, so a limit on address space fits badly. */
static int64_t own_bytes(pid_t process) {
    char text[128];
    long resident = 0, shared = 0;
    snprintf(text, sizeof text, "/proc/%d/statm", process);
    int file = open(text, O_RDONLY);
    ssize_t count = file < 0 ? -1 : read(file, text, sizeof text - 1);
    if (file >= 0) close(file);
    text[count < 0 ? 0 : count] = 0;
    sscanf(text, "%*d %ld %ld", &resident, &shared);
    return (int64_t)(resident - shared) * sysconf(_SC_PAGESIZE);
}

static int limit_passed(pid_t process) {
    int64_t deadline = deadline_ms;
    if (!deadline) return ENDED;
    return now_ms() > deadline ? OUT_OF_TIME : own_bytes(process) > most_bytes ? OUT_OF_MEMORY : ENDED;
}

/* Ends the worker when its owner has gone, or when its own audit passes a limit. */
static void *watch(void *unused) {
    for (;;) {
        struct pollfd input = {0, POLLRDHUP, 0};
        if (poll(&input, 1, 5 * LOOK_MS) > 0) _exit(0);
        int reason = is_waiting ? ENDED : limit_passed(getpid());
        if (reason && !is_waiting && deadline_ms) _exit(100 + reason);
    }
    return unused;
}

lean_obj_res vouch_start(void) {
    pthread_t watcher;
    struct rlimit none = {0, 0};
    setrlimit(RLIMIT_CORE, &none);
    signal(SIGPIPE, SIG_IGN);
    /* A fork must not open our memory or descriptors through /proc. */
    if (prctl(PR_SET_DUMPABLE, 0) || pthread_create(&watcher, NULL, watch, NULL)) _exit(1);
    return lean_box(0);
}

/* From now on, for the fork and for the worker alike. No time means no limits. */
lean_obj_res vouch_limit(uint32_t milliseconds, uint32_t mebibytes) {
    static int64_t before;
    if (!milliseconds || !before) before = own_bytes(getpid());
    most_bytes = before + ((int64_t)mebibytes << 20);
    deadline_ms = milliseconds ? now_ms() + milliseconds : 0;
    return lean_box(0);
}

#define LOAD(field) BPF_STMT(BPF_LD | BPF_W | BPF_ABS, offsetof(struct seccomp_data, field))
#define ALLOW BPF_STMT(BPF_RET | BPF_K, SECCOMP_RET_ALLOW)
#define FAIL(code) BPF_STMT(BPF_RET | BPF_K, SECCOMP_RET_ERRNO | (code))
#define PERMIT(name) BPF_JUMP(BPF_JMP | BPF_JEQ | BPF_K, SYS_##name, 0, 1), ALLOW
#define PERMIT_IF(name, argument, test, value, holds) \
    BPF_JUMP(BPF_JMP | BPF_JEQ | BPF_K, SYS_##name, 0, 4), LOAD(args[argument]), \
    BPF_JUMP(BPF_JMP | test | BPF_K, value, !(holds), holds), ALLOW, FAIL(EPERM)

/* Computing, threads and reading files: no process, socket or signal to another, and no file opened for writing. */
static void restrict_calls(void) {
    struct sock_filter rules[] = {
        LOAD(arch), BPF_JUMP(BPF_JMP | BPF_JEQ | BPF_K, ARCHITECTURE, 1, 0), FAIL(ENOSYS), LOAD(nr),
        PERMIT(futex), PERMIT(mmap), PERMIT(munmap), PERMIT(mprotect), PERMIT(madvise), PERMIT(mremap), PERMIT(brk),
        PERMIT(read), PERMIT(write), PERMIT(close), PERMIT(lseek), PERMIT(fstat), PERMIT(newfstatat),
        PERMIT(clock_gettime), PERMIT(clock_nanosleep), PERMIT(sched_yield), PERMIT(getpid), PERMIT(gettid),
        PERMIT(getrandom), PERMIT(getrusage), PERMIT(sched_getaffinity), PERMIT(set_robust_list), PERMIT(rseq),
        PERMIT(rt_sigaction), PERMIT(rt_sigprocmask), PERMIT(rt_sigreturn), PERMIT(sigaltstack), PERMIT(exit),
        PERMIT(exit_group), PERMIT(statx),
        PERMIT_IF(clone, 0, BPF_JSET, CLONE_THREAD, 1),
        PERMIT_IF(fcntl, 1, BPF_JEQ, F_GETFL, 1),
        PERMIT_IF(tgkill, 0, BPF_JEQ, getpid(), 1),
        PERMIT_IF(prlimit64, 2, BPF_JEQ, 0, 1),
        PERMIT_IF(openat, 2, BPF_JSET, O_WRONLY | O_RDWR | O_CREAT | O_TRUNC, 0),
        FAIL(ENOSYS),
    };
    struct sock_fprog program = {sizeof rules / sizeof *rules, rules};
    if (prctl(PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0) || prctl(PR_SET_SECCOMP, SECCOMP_MODE_FILTER, &program)) raise(SIGKILL);
}

/* 0 in the fork, 1 in the worker, and 2 if there is no fork. */
uint32_t vouch_fork(uint8_t slot) {
    int ends[2];
    pid_t worker = getpid();
    if (socketpair(AF_UNIX, SOCK_STREAM, 0, ends)) return 2;
    pid_t child = fork();
    if (child) {
        close(ends[1]);
        if (child < 0) return close(ends[0]), 2;
        forks[slot].process = child, forks[slot].channel = ends[0], forks[slot].passed = ENDED;
        return 1;
    }
    prctl(PR_SET_PDEATHSIG, SIGKILL);
    if (getppid() != worker) _exit(0);
    int nothing = open("/dev/null", O_RDWR), last = ends[1] > nothing ? ends[1] : nothing;
    if (forks[!slot].process) close(forks[!slot].channel);
    for (int standard = 0; standard < CHANNEL; standard++)
        if (dup2(nothing, standard) < 0) raise(SIGKILL);
    dup2(ends[1], CHANNEL);
    for (int other = CHANNEL + 1; other <= last; other++) close(other);
    forks[slot].process = 0, forks[slot].channel = CHANNEL, deadline_ms = 0;
    restrict_calls();
    lean_init_task_manager_using(1); /* the worker's threads were not copied */
    return 0;
}

/* Whether the fork is there, has sent nothing unasked, and has not grown. */
uint8_t vouch_is_fit(uint8_t slot) {
    struct pollfd unasked = {forks[slot].channel, POLLIN, 0};
    pid_t child = forks[slot].process;
    return child && !poll(&unasked, 1, 0) && own_bytes(child) < own_bytes(getpid()) + MOST_GROWTH;
}

/* To the other end, from the worker or the fork. A failure shows when the answer is read. */
lean_obj_res vouch_send(uint8_t slot, b_lean_obj_arg frame) {
    uint64_t size = lean_sarray_size(frame);
    struct { const char *data; size_t left; } parts[] = {{(char *)&size, sizeof size}, {(char *)lean_sarray_cptr(frame), size}};
    for (int part = 0; part < 2; part++)
        for (ssize_t count; parts[part].left; parts[part].data += count, parts[part].left -= count)
            if ((count = write(forks[slot].channel, parts[part].data, parts[part].left)) <= 0) return lean_box(0);
    return lean_box(0);
}

lean_obj_res vouch_leave(void) { _exit(0); }

static bool read_all(uint8_t slot, void *data, size_t size) {
    static int64_t next_look;
    while (size) {
        struct pollfd ready = {forks[slot].channel, POLLIN, 0};
        bool is_ready = !forks[slot].process || poll(&ready, 1, LOOK_MS) > 0;
        if (now_ms() >= next_look) {
            next_look = now_ms() + LOOK_MS;
            if ((forks[slot].passed = limit_passed(forks[slot].process))) return false;
        }
        ssize_t count = is_ready ? read(forks[slot].channel, data, size) : 0;
        if (is_ready && count <= 0) return false;
        data = (char *)data + count, size -= count;
    }
    return true;
}

/* The other end's next frame, or none if it has ended or passed a limit. */
lean_obj_res vouch_receive(uint8_t slot) {
    uint64_t size;
    lean_object *result = lean_box(0);
    is_waiting = true;
    if (read_all(slot, &size, sizeof size) && size <= LARGEST_FRAME) {
        lean_object *frame = lean_alloc_sarray(1, size, size);
        if (read_all(slot, lean_sarray_cptr(frame), size))
            lean_ctor_set(result = lean_alloc_ctor(1, 1, 0), 0, frame);
        else
            lean_dec(frame);
    }
    if (lean_is_scalar(result)) deadline_ms = 0;
    is_waiting = false;
    return result;
}

/* Ends the fork, and says how it had ended. */
uint32_t vouch_reap(uint8_t slot) {
    if (!forks[slot].process) return ENDED;
    /* One that has closed its end is past our signal, so its status is its own. */
    struct pollfd closed = {forks[slot].channel, POLLRDHUP, 0};
    int status = 0, has_ended = poll(&closed, 1, 0) > 0;
    kill(forks[slot].process, SIGKILL);
    waitpid(forks[slot].process, &status, 0);
    close(forks[slot].channel);
    forks[slot].process = 0;
    if (forks[slot].passed) return forks[slot].passed;
    return has_ended && WIFSIGNALED(status) && WTERMSIG(status) == SIGKILL ? KILLED : ENDED;
}
