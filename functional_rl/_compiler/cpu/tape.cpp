// Plays a recorded list of kernel calls and loops. tape.py describes the format.
#include <omp.h>
#include <pthread.h>
#include <sched.h>
#include <signal.h>
#include <unistd.h>

#include <cstdint>
#include <cstring>
#include <exception>
#include <vector>

namespace {

enum Base { ZERO, SCRATCH, MEMBERS_SCRATCH, FIRST_TENSOR };
enum Instruction { END, COPY, REPEAT };

// Every tape shares its thread's scratch memory, which therefore stays in the cache.
template <Base>
int64_t scratch(int64_t bytes) {
    struct alignas(64) Line { char bytes[64]; };
    thread_local std::vector<Line> memory;
    if (const size_t lines = bytes / sizeof(Line) + 1; lines > memory.size()) {
        memory = std::vector<Line>();
        memory.resize(lines);
    }
    return reinterpret_cast<int64_t>(memory.data());
}

// Rounds that threads share. A thread starts on the same ones in every call, whose data its core's cache
// still holds, and then takes over from the far end what a slower thread has not begun.
struct Job {
    int64_t rounds, threads;
    void (*play)(const void* context, int64_t round);
    const void* context;
    std::vector<char> taken;
    bool has_failed = false;
    std::exception_ptr failure;

    template <typename Round>
    Job(int64_t rounds, int64_t threads, const Round& round) : rounds(rounds), threads(threads), context(&round), taken(rounds) {
        play = [](const void* context, int64_t index) { (*static_cast<const Round*>(context))(index); };
    }

    void take(int64_t round) {
        if (__atomic_load_n(&taken[round], __ATOMIC_RELAXED) || __atomic_exchange_n(&taken[round], 1, __ATOMIC_RELAXED))
            return;
        try {
            play(context, round);
        } catch (...) {
            if (!__atomic_exchange_n(&has_failed, true, __ATOMIC_RELAXED)) failure = std::current_exception();
        }
    }

    void work(int64_t thread) {
        const int64_t first = thread * rounds / threads;
        for (int64_t round = first; round < (thread + 1) * rounds / threads; round++) take(round);
        for (int64_t back = 1; back <= rounds; back++) take((first + rounds - back) % rounds);
    }
};

// Leaves the core's resources to its other hardware thread.
inline void idle() {
#ifdef __x86_64__
    __builtin_ia32_pause();
#endif
}

// Threads for a run's own loop. Unlike OpenMP's, nobody waits for one that has not begun, and an idle one
// gives its core to whoever needs it, such as an environment's worker.
class Helpers {
    static constexpr double SECONDS_AWAKE = 2e-3;
    pthread_mutex_t owner = PTHREAD_MUTEX_INITIALIZER, lock = PTHREAD_MUTEX_INITIALIZER;
    pthread_cond_t news = PTHREAD_COND_INITIALIZER;
    Job* job = nullptr;
    int64_t jobs = 0, started = 0, numbered = 0, at_work = 0;

    template <typename T>
    static T read(const T& x) { return __atomic_load_n(&x, __ATOMIC_SEQ_CST); }

    static void* serve(void* pool) {
        Helpers& self = *static_cast<Helpers*>(pool);
        const int64_t number = __atomic_add_fetch(&self.numbered, 1, __ATOMIC_SEQ_CST);
        omp_set_num_threads(1);
        for (int64_t seen = 0;;) {
            for (const double until = omp_get_wtime() + SECONDS_AWAKE; read(self.jobs) == seen && omp_get_wtime() < until;) {
                for (int i = 0; i < 100 && read(self.jobs) == seen; i++) idle();
                if (read(self.jobs) == seen) sched_yield();
            }
            if (read(self.jobs) == seen) {
                pthread_mutex_lock(&self.lock);
                while (read(self.jobs) == seen) pthread_cond_wait(&self.news, &self.lock);
                pthread_mutex_unlock(&self.lock);
            }
            seen = read(self.jobs);
            __atomic_add_fetch(&self.at_work, 1, __ATOMIC_SEQ_CST);
            if (Job* job = read(self.job); job && number < job->threads) job->work(number);
            __atomic_sub_fetch(&self.at_work, 1, __ATOMIC_SEQ_CST);
        }
    }

    void start(int64_t count) {
        // Signals are for Python's main thread.
        sigset_t all, usual;
        sigfillset(&all);
        pthread_sigmask(SIG_SETMASK, &all, &usual);
        for (pthread_t thread; started < count && !pthread_create(&thread, nullptr, serve, this); started++)
            pthread_detach(thread);
        pthread_sigmask(SIG_SETMASK, &usual, nullptr);
    }

   public:
    const pid_t process = getpid();

    void share(Job& work) {
        if (pthread_mutex_trylock(&owner)) return work.work(0);
        if (started < work.threads - 1) start(work.threads - 1);
        __atomic_store_n(&job, &work, __ATOMIC_SEQ_CST);
        pthread_mutex_lock(&lock);
        __atomic_add_fetch(&jobs, 1, __ATOMIC_SEQ_CST);
        pthread_mutex_unlock(&lock);
        pthread_cond_broadcast(&news);
        work.work(0);
        __atomic_store_n(&job, nullptr, __ATOMIC_SEQ_CST);
        // Giving way at once could cost this thread its core for a whole time slice.
        for (const double until = omp_get_wtime() + 1e-4; read(at_work);)
            omp_get_wtime() > until ? void(sched_yield()) : idle();
        pthread_mutex_unlock(&owner);
    }
};

Helpers& helpers() {
    static Helpers* pool = new Helpers;
    if (pool->process != getpid()) pool = new Helpers;  // A fork keeps no threads.
    return *pool;
}

struct Player {
    std::vector<int64_t> bases, arguments;
    int64_t members_scratch_bytes, threads;

    int64_t value(const int64_t* word) const { return bases[word[0]] + word[1]; }

    void play(const int64_t* word) {
        while (const int64_t instruction = *word++) {
            if (instruction == REPEAT) {
                word = repeat(word);
            } else if (instruction == COPY) {
                const auto to = reinterpret_cast<void*>(value(word)), from = reinterpret_cast<void*>(value(word + 2));
                if (const int64_t bytes = value(word + 4)) std::memcpy(to, from, bytes);
                word += 6;
            } else {
                const size_t count = *word++;
                if (arguments.size() < count) arguments.resize(count);
                for (size_t i = 0; i < count; i++, word += 2) arguments[i] = value(word);
                reinterpret_cast<void (*)(const int64_t*)>(instruction)(arguments.data());
            }
        }
    }

    void play_round(const int64_t* rows, const int64_t* body, int64_t round) {
        for (const int64_t* row = rows; row < body; row += 4) bases[row[0]] = value(row + 1) + round * row[3];
        play(body);
    }

    const int64_t* repeat(const int64_t* word) {
        const int64_t rounds = word[0], parallel = word[1], *rows = word + 4, *body = rows + 4 * word[2];
        if (!parallel) {
            for (int64_t round = 0; round < rounds; round++) play_round(rows, body, round);
            return body + word[3];
        }
        const auto member = [&](int64_t round) {
            Player own = *this;
            own.bases[MEMBERS_SCRATCH] = scratch<MEMBERS_SCRATCH>(members_scratch_bytes);
            own.play_round(rows, body, round);
        };
        // Here OpenMP's threads do the work, since torch's operators around this call keep them awake.
        Job job(rounds, threads, member);
#pragma omp parallel num_threads(threads)
        job.work(omp_get_thread_num());
        if (job.failure) std::rethrow_exception(job.failure);
        return body + word[3];
    }
};

// A tape with its tensors. A member's slice of each begins one stride after the last member's.
struct Play {
    const int64_t* words;
    int64_t tensors, rows, scratch_bytes, members_scratch_bytes;
    const int64_t *pointers, *strides;
};

void play_for(int64_t member, const int64_t* sequence, int64_t length, int64_t threads) {
    Player player{{}, {}, 0, threads};
    for (const int64_t* entry = sequence; entry < sequence + 2 * length; entry += 2) {
        const Play& play = *reinterpret_cast<const Play*>(entry[0]);
        player.members_scratch_bytes = play.members_scratch_bytes;
        player.bases.resize(FIRST_TENSOR + play.tensors + play.rows);
        player.bases[SCRATCH] = scratch<SCRATCH>(play.scratch_bytes);
        for (int64_t i = 0; i < play.tensors; i++)
            player.bases[FIRST_TENSOR + i] = play.pointers[i] + (member ? member * play.strides[i] : 0);
        for (int64_t time = 0; time < entry[1]; time++) player.play(play.words);
    }
}

struct UsingThreads {
    const int usual = omp_get_max_threads();
    explicit UsingThreads(int threads) { omp_set_num_threads(threads); }
    ~UsingThreads() { omp_set_num_threads(usual); }
};

}  // namespace

// The sequence has `length` pairs of a Play's address and how many times to play it.
extern "C" void kernel(const int64_t* sequence, int64_t length, int64_t members, int64_t threads) {
    const UsingThreads using_threads(members == 1 ? threads : 1);
    const auto member = [&](int64_t index) { play_for(index, sequence, length, threads); };
    if (members == 1) return member(0);
    Job job(members, threads < members ? threads : members, member);
    job.threads == 1 ? job.work(0) : helpers().share(job);
    if (job.failure) std::rethrow_exception(job.failure);
}
