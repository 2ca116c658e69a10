import Elaborate
import Codec

/-! The forks that elaborate files. They are confined and limited, and send back only a report and declarations. -/
open Lean

namespace Vouch

/-- No candidate ever runs in the fork for statements, so none can change what is to be proved. -/
inductive Fork
  | statements | candidates

namespace Fork

/-- These are in `confine.c`, which says what they do. -/
@[extern "vouch_start"] opaque start : BaseIO Unit
@[extern "vouch_limit"] opaque limit (milliseconds mebibytes : UInt32) : BaseIO Unit
@[extern "vouch_fork"] opaque create (fork : Fork) : BaseIO UInt32
@[extern "vouch_is_fit"] opaque isFit (fork : Fork) : BaseIO Bool
@[extern "vouch_send"] opaque send (fork : Fork) (frame : @& ByteArray) : BaseIO Unit
@[extern "vouch_receive"] opaque receive (fork : Fork) : BaseIO (Option ByteArray)
@[extern "vouch_reap"] opaque reap (fork : Fork) : BaseIO UInt32
@[extern "vouch_leave"] opaque leave : BaseIO Unit

def parse [FromJson α] (bytes : ByteArray) : Option α :=
  (String.fromUTF8? bytes).bind fun text => (Json.parse text >>= fromJson?).toOption

unsafe def serve (fork : Fork) (base : Environment) : IO Unit := do
  let last ← IO.mkRef none
  while let some (job : Job) := (← fork.receive).bind parse do
    let (report, bytes) ← try
      let (report, env) ← elaborate base last job
      pure (report, ← Codec.encode (if job.wanted && report.refusal.isNone then newDeclarations env.toKernelEnv else #[]))
    catch error => pure (stopped "elaboration" "lean_error" (toString error) #[], .empty)
    fork.send (toJson report).compress.toUTF8
    fork.send bytes

def lost (how : UInt32) : Report :=
  let (code, detail) := match how with
    | 1 => ("time_limit", "")
    | 2 => ("memory_limit", "")
    | 3 => ("worker_died", "its fork was killed")
    | _ => ("crashed", "Lean ended while elaborating it")
  stopped "elaboration" code detail #[]

/-- A fork costs more than most proofs do, so one goes on until it fails, grows or is reaped. -/
unsafe def run (fork : Fork) (base : Environment) (job : Job) (milliseconds mebibytes : Nat) : IO (Report × ByteArray) := do
  unless ← fork.isFit do
    discard fork.reap
    match ← fork.create with
    | 0 => try fork.serve base finally leave
    | 1 => pure ()
    | _ => return (stopped "worker" "worker_died" "it could not fork" #[], .empty)
  limit milliseconds.toUInt32 mebibytes.toUInt32
  fork.send (toJson job).compress.toUTF8
  if let some report := (← fork.receive).bind parse then
    if let some bytes ← fork.receive then return (report, bytes)
  return (lost (← fork.reap), .empty)

end Fork
end Vouch
