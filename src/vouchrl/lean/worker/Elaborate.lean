import Codec
import Gate
import Metacode
import Native

/-! Running a file's commands, in a process apart from the audit's. -/
open Lean Elab

namespace Vouch

def mostMessages := 8
def longestMessage := 2000

def addMessages (notes : Array Note) (log : MessageLog) : IO (Array Note) := do
  let mut notes := notes
  for message in log.toList do
    let isError := message.severity == .error
    -- Room is kept for errors, so that warnings cannot crowd them out.
    if notes.size < (if isError then 2 * mostMessages else mostMessages) then
      let severity := if isError then "error" else if message.severity == .warning then "warning" else "info"
      let text := toString ((← message.data.toString).take longestMessage)
      notes := notes.push { severity, line := message.pos.line, column := message.pos.column, text }
  return notes

/-- A file, as far as it has been run. -/
structure Progress where
  position : Parser.ModuleParserState
  state : Command.State
  notes : Array Note := #[]
  /-- Whether it has asked for more heartbeats than it was given. -/
  isCapped : Bool := false
  /-- An import of its own that the statement lacks, and that it has to do without. -/
  lacking : Option Name := none

/-- How a path runs commands. -/
structure Runner where
  options : Options
  /-- Runs a command, and may refuse it. The flag says whether it is subject to the gate. -/
  run : Syntax → Bool → Command.CommandElabM (Option Refusal)
  beforeCommand : Progress → IO Unit := fun _ => pure ()

/-- `stx` with every `maxHeartbeats` above `cap` lowered to it. The state says whether there was one. -/
def capped (cap : Nat) (stx : Syntax) : StateM Bool Syntax := stx.replaceM fun part => do
  unless lastPart part.getKind == "set_option" && part[1].getId == `maxHeartbeats do return none
  let isAbove (arg : Syntax) := arg.isNatLit?.any fun asked => asked == 0 || asked > cap
  unless part.getArgs.any isAbove do return none
  set true
  return some (part.setArgs (part.getArgs.map fun arg => if isAbove arg then (Syntax.mkNumLit (toString cap)).raw else arg))

/-- `bv_decide` starts a solver, which no file may. Nor could a proof rest on its axiom, so the rest of the file goes on. -/
def withoutSolver (env : Environment) (stx : Syntax) : Syntax := Id.run <| stx.replaceM fun part =>
  let instead := "first | (bv_normalize; done) | (trace \"bv_decide has no solver, and counts as sorry\"; exact sorryAx _ true)"
  pure (if lastPart part.getKind == "bvDecide" then (Parser.runParserCategory env `tactic instead).toOption else none)

/-- Every file is run as if it were no `module`, so the private names that its `import all` opens are made aliases. -/
def withPrivateNames (base : Environment) (header : Syntax) : Environment := Id.run do
  let mut env := base
  for line in header[header.getNumArgs - 1].getArgs do
    let some index := (line.find? (·.isToken "all")).bind fun _ => (line.find? (·.isIdent)).bind (base.getModuleIdx? ·.getId)
      | continue
    for name in base.header.moduleData[index.toNat]!.constNames do
      if let some written := privateToUserName? name then env := addAlias env written name
  return env

def begin (base : Environment) (runner : Runner) (job : Job) : IO (Except Report Progress) := do
  let (header, position, log) ← Parser.parseHeader (Parser.mkInputContext job.source "proof.lean")
  if log.hasErrors then return .error (stopped "parse" "syntax_error" "in the header" (← addMessages #[] log))
  let modules := (headerToImports header).map (·.module)
  if job.gated && !modules.contains `Init then return .error (stopped "gate" "changed_imports" "prelude")
  let lacking := modules.find? fun name => job.gated && (base.getModuleIdx? name).isNone
  -- With `Elab.async` on, errors would arrive after the loop has moved on.
  let options := (runner.options.setBool `Elab.async false).setBool `debug.skipKernelTC !job.checked
  let options := if job.isStatement then options.setBool `warn.sorry false else options
  let cap := job.limits.heartbeats
  let isCapped := cap != 0 && cap * 1000 < Core.getMaxHeartbeats options
  let state := Command.mkState (withPrivateNames base header) {} (if isCapped then options.set `maxHeartbeats cap else options)
  return .ok { position, state := { state with infoState.enabled := false }, isCapped, lacking }

def failure (cap : Nat) (progress : Progress) : Report :=
  let isOutOfHeartbeats := progress.notes.any fun note =>
    note.severity == "error" && mentions note.text s!"maximum number of heartbeats ({cap})"
  stopped "elaboration" (if progress.isCapped && isOutOfHeartbeats then "heartbeat_limit" else "lean_error") "" progress.notes

/-- The rest of a file's commands, up to the first that is refused or has an error. -/
unsafe def elaborate (base : Environment) (runner : Runner) (job : Job) (start : Progress) :
    IO (Except Report Progress) := do
  let inputCtx := Parser.mkInputContext job.source "proof.lean"
  let kinds := (((Parser.parserExtension.getState base).categories.find? `command).map (·.kinds)).getD {}
  let needsSolver := mentions job.source "bv_decide"
  let mut progress := start
  repeat
    runner.beforeCommand progress
    let (before, scope, notes) := (progress.state.env, progress.state.scopes.head!, progress.notes)
    let context : Parser.ParserModuleContext :=
      { env := before, options := scope.opts, currNamespace := scope.currNamespace, openDecls := scope.openDecls }
    let (written, position, log) := Parser.parseCommand inputCtx context progress.position {}
    if log.hasErrors then return .error (stopped "parse" "syntax_error" "" (← addMessages notes log))
    let isGated := job.gated && (written.getTailPos?.getD position.pos).byteIdx > job.trusted
    let refuse (why : Refusal) : Except Report Progress := .error (stopped "gate" why.code why.detail notes)
    if isGated then
      if let some why := Gate.check kinds.contains written then return refuse why
    if Parser.isTerminalCommand written then break
    let cap := job.limits.heartbeats
    let (stx, isCapped) := if cap == 0 then (written, false) else (capped cap written).run progress.isCapped
    let stx := if needsSolver then withoutSolver before stx else stx
    let commandState := { progress.state with messages := {} }
    let state ← IO.mkRef ({ commandState, parserState := position, cmdPos := progress.position.pos } : Frontend.State)
    let refused ← Frontend.runCommandElabM (runner.run stx isGated) { inputCtx } state
    let state := (← state.get).commandState
    if let some why := refused then return refuse why
    progress := { progress with position, state, notes := ← addMessages notes state.messages, isCapped }
    if state.messages.hasErrors then
      -- A tactic block ends at the first thing that is no tactic. That is then the fault, and not the goals that remain.
      let (_, _, next) := Parser.parseCommand inputCtx context position {}
      let isCutShort := next.hasErrors && progress.notes.all fun note =>
        note.severity != "error" || note.text.startsWith "unsolved goals"
      if isCutShort then return .error (stopped "parse" "syntax_error" "" (← addMessages notes next))
      return .error (failure cap progress)
    if isGated then
      if let some why := Metacode.check job.source before state.env then return refuse why
  return .ok progress

/-- A job's report and declarations. If there are `claims`, they are evaluated after the file. -/
unsafe def perform (base : Environment) (runner : Runner) (job : Job) (claims : ByteArray)
    (known : Option Progress := none) : IO (Report × ByteArray) := do
  let run : ExceptT Report IO (Report × ByteArray) := do
    let start ← match known with
      | some progress => pure progress
      | none => ExceptT.mk (begin base runner job)
    let blamed (report : Report) : Report := match start.lacking with
      | some name =>
        let mayNeedIt := report.refusal.any fun why => why.code == "lean_error" || why.code == "syntax_error"
        if mayNeedIt then stopped "gate" "changed_imports" s!"it fails without its import {name}" report.messages else report
      | none => report
    let progress ← ExceptT.mk ((·.mapError blamed) <$> elaborate base runner job start)
    if let some why ← Native.evaluate progress.state.env (← Codec.decode claims) then
      throw (stopped "audit" why.code why.detail)
    let declarations := if job.wanted then newDeclarations progress.state.env.constants else #[]
    return ({ messages := progress.notes }, ← Codec.encode (Native.withAxioms declarations))
  match ← run.run.toBaseIO with
  | .ok (.ok result) => return result
  | .ok (.error report) => return (report, ByteArray.empty)
  | .error error => return (stopped "elaboration" "lean_error" (toString error), ByteArray.empty)

end Vouch
