#define _GNU_SOURCE
#include "pool.h"

#include <pthread.h>
#include <sched.h>
#include <stdatomic.h>
#include <stdint.h>
#include <time.h>

/* How long an idle thread spins before it sleeps. That covers the Python between two kernels, and is short enough that
 * a worker that has finished its pass soon leaves the cores to the next worker. */
#define SPIN_NANOSECONDS 250000
#define SPINS_PER_YIELD 64

static struct {
    range_fn fn;
    const void *context;
    int count;
    atomic_int grain;
    _Alignas(64) atomic_int unclaimed;
    _Alignas(64) atomic_int unfinished;
} job;

static atomic_int thread_count = 1;
static atomic_int sleepers;
static pthread_mutex_t job_lock = PTHREAD_MUTEX_INITIALIZER;
static pthread_mutex_t sleep_lock = PTHREAD_MUTEX_INITIALIZER;
static pthread_cond_t wake = PTHREAD_COND_INITIALIZER;

static int64_t now(void) {
    struct timespec t;
    clock_gettime(CLOCK_MONOTONIC, &t);
    return (int64_t)t.tv_sec * 1000000000 + t.tv_nsec;
}

static void relax(unsigned spins) {
    if (spins % SPINS_PER_YIELD == 0) sched_yield();
#if defined(__x86_64__)
    __builtin_ia32_pause();
#elif defined(__aarch64__)
    __asm__ volatile("yield");
#endif
}

/* The first ranges are long, so that memory streams well, and later ones are shorter, so that the threads finish
 * together. A job waits only for threads that have claimed a range, so one that is asleep or descheduled delays
 * none. */
static void work(void) {
    int left = atomic_load(&job.unclaimed);
    while (left > 0) {
        int take = left / (2 * thread_count), grain = job.grain;
        if (take < grain) take = grain < left ? grain : left;
        if (!atomic_compare_exchange_weak(&job.unclaimed, &left, left - take)) continue;
        /* The claim keeps the job alive, so only now may its fields be read. */
        int begin = job.count - left;
        job.fn(job.context, begin, begin + take);
        atomic_fetch_sub(&job.unfinished, take);
        left = atomic_load(&job.unclaimed);
    }
}

static void await_job(void) {
    int64_t sleep_at = now() + SPIN_NANOSECONDS;
    for (unsigned spins = 1; atomic_load(&job.unclaimed) == 0; spins++) {
        relax(spins);
        if (spins % SPINS_PER_YIELD || now() < sleep_at) continue;
        pthread_mutex_lock(&sleep_lock);
        atomic_fetch_add(&sleepers, 1);
        if (atomic_load(&job.unclaimed) == 0) pthread_cond_wait(&wake, &sleep_lock);
        atomic_fetch_sub(&sleepers, 1);
        pthread_mutex_unlock(&sleep_lock);
        sleep_at = now() + SPIN_NANOSECONDS;
    }
}

static void *pool_thread(void *unused) {
    for (;;) {
        await_job();
        work();
    }
    return unused;
}

int pool_grow(int threads) {
    pthread_mutex_lock(&job_lock);
    pthread_t thread;
    while (thread_count < threads && pthread_create(&thread, NULL, pool_thread, NULL) == 0) {
        pthread_detach(thread);
        thread_count++;
    }
    pthread_mutex_unlock(&job_lock);
    return thread_count;
}

int pool_size(void) { return thread_count; }

void parallel_for(range_fn fn, const void *context, int count, int grain) {
    if (count <= grain || thread_count == 1) {
        if (count > 0) fn(context, 0, count);
        return;
    }
    pthread_mutex_lock(&job_lock);
    job.fn = fn;
    job.context = context;
    job.count = count;
    job.grain = grain > 0 ? grain : 1;
    atomic_store(&job.unfinished, count);
    atomic_store(&job.unclaimed, count);
    if (atomic_load(&sleepers)) {
        pthread_mutex_lock(&sleep_lock);
        pthread_cond_broadcast(&wake);
        pthread_mutex_unlock(&sleep_lock);
    }
    work();
    for (unsigned spins = 1; atomic_load(&job.unfinished); spins++) relax(spins);
    pthread_mutex_unlock(&job_lock);
}
